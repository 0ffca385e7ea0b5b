"""What a run shows: the progress display (display.py), trackers (trackers.py) and the report's page (page.py)."""

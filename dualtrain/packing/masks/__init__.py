"""`pack --masks`: segmentation masks as people have them.

Start at opening.py. files.py reads a folder of pictures, whose values colours.py settles. run_lengths.py reads a table
of run-length codes, and polygons.py COCO's JSON and GeoJSON. Each gives a `MaskSource`, which storing.py packs.
"""

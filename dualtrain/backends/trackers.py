"""accelerate's experiment trackers, used without its Accelerator so that every backend has them."""

import logging
import os
from pathlib import Path
from typing import Any

from dualtrain.errors import UserError, suggest


def tracker_class(name: str) -> Any:
    os.environ["USE_TORCH_XLA"] = "0"  # Or accelerate takes the TPU.
    from accelerate import tracking

    tracking.logger = logging.getLogger(tracking.__name__)  # Its own raises unless a process group was set up.
    if name not in tracking.LOGGER_TYPE_TO_CLASS:
        raise UserError(f"run.trackers: there is no tracker {name}.{suggest(name, tracking.LOGGER_TYPE_TO_CLASS)}")
    if name not in map(str, tracking.get_available_trackers()):
        raise UserError(f"run.trackers: {name} is not installed. Run pip install {name}, or remove it.")
    return tracking.LOGGER_TYPE_TO_CLASS[name]


def start_tracker(name: str, folder: Path, settings: dict[str, str]) -> Any:
    kind = tracker_class(name)
    tracker = kind(folder.absolute().name, *[str(folder / name)] * kind.requires_logging_directory)
    tracker.main_process_only = False  # Only rank 0 comes here, and accelerate would start a process group to ask.
    tracker.start()
    tracker.store_init_configuration(settings)
    return tracker

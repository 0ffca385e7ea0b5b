"""An error in the user's own code, as one message that names their line and the rule."""

import re
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from dualtrain.errors import RunError, UserError, one_line
from dualtrain.plugins import Plugins, load_plugins, own_files

Result = TypeVar("Result")
_READS_VALUES = re.compile(
    r"DynamicOutputShape|DataDependent|data-(in)?dependent|meta.? (tensor|device|implementation|backend|kernel)"
    r"|tensor subclass",
    re.IGNORECASE,
)
_OTHER_DEVICE = re.compile("on the (expected|same) device")
_FIXED_SHAPES = (
    "Tasks, models, losses and augmentations are traced on tensors without values, so they must work without reading "
    "any: no boolean mask as an index or other shape that depends on the data, no `if` on a tensor, no .item() and no "
    "NumPy. Use torch.where, or multiply by the mask."
)
_SEE_THE_MANUAL = "Mend that line. docs/plugins.md and docs/own-task.md say what each function gets and must return."


@contextmanager
def naming_plugin_lines() -> Iterator[None]:
    try:
        yield
    except RunError:
        raise
    except Exception as error:
        if (explained := _explained(error)) is None:
            raise
        raise explained from error


def with_plugins(files: Plugins, work: Callable[[Any], Result], argument: Any) -> Result:
    """Load the plugins and then do the work, as a replica in a process of its own must."""
    load_plugins(files)
    with naming_plugin_lines():
        return work(argument)


class PluginError(UserError):
    """An error in a plugin, whose message already names the user's line."""


def described(frame: traceback.FrameSummary) -> str:
    return f"{frame.filename}, line {frame.lineno}, in {frame.name}" + (f" (`{frame.line}`)" if frame.line else "")


def _explained(error: BaseException) -> UserError | None:
    """A message of ours may have the user's error as its cause."""
    files, cause = own_files(), error.__cause__ if isinstance(error, UserError) else error
    if isinstance(error, PluginError) or cause is None or not files:
        return None
    frames = [frame for frame in traceback.extract_tb(cause.__traceback__) if frame.filename in files]
    if not frames:
        if cause is error and "modified by an inplace operation" in str(error):
            return PluginError(
                f"A plugin changes a tensor in place that the backward pass needs: {one_line(error)}. Write x = x + y "
                "for x += y."
            )
        return None
    frame, reads = frames[-1], _READS_VALUES.search(f"{type(cause).__name__} {cause}")
    if any(each.name == "<module>" for each in frames):
        return None  # Loading the file has named its line.
    place = described(frame)
    if _OTHER_DEVICE.search(str(cause)):
        return PluginError(f"{place} uses a tensor that is not on the model's device. Make it with device=x.device.")
    if reads:
        return PluginError(f"{place} reads a tensor's values. {_FIXED_SHAPES}")
    return PluginError(f"{place}: {one_line(cause)}. {_SEE_THE_MANUAL}" if cause is error else f"{place}: {error}")

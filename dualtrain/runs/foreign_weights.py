"""A model's tensors within another program's checkpoint, such as timm's train.py and Lightning write."""

import pickle
import re
import zipfile
from collections import Counter, OrderedDict
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from dualtrain.errors import UserError

_WRAPPERS = ("_orig_mod",)
_DEEPEST = 2
_AVERAGE = re.compile(r"(?<![a-z])ema(?![a-z])|E(MA|ma)(?![a-z])")
_BESIDE_THE_AVERAGE = "current_model_state"
"""Where Lightning's WeightAveraging keeps the model, while `state_dict` holds the average."""


class _Unread:
    """Stands in for any class or function that the file names, such as those of its hyperparameters."""

    def __init__(self, *_: Any) -> None:
        pass

    def __setstate__(self, _: Any) -> None:
        pass


class _UnreadMapping:
    """torch fills only a real dictionary with items."""

    def __new__(cls, *_: Any) -> Any:
        return OrderedDict()


def read_torch_file(path: Path) -> dict[str, Tensor]:
    """Each tensor under its place in the file, as `state_dict.fc.weight`. Nothing that the file names is run."""
    try:
        named = torch.serialization.get_unsafe_globals_in_checkpoint(path) if zipfile.is_zipfile(path) else []
        stand_ins = [(_UnreadMapping if name.lower().endswith("dict") else _Unread, name) for name in named]
        with torch.serialization.safe_globals(list(stand_ins)):
            tensors = dict(_tensors(torch.load(path, "cpu", weights_only=True), "", 0))
    except (pickle.UnpicklingError, RuntimeError, OSError, EOFError, LookupError, ValueError, TypeError):
        tensors = {}
    if not tensors:
        raise UserError(
            f"model.init_from: {path} is not a safetensors file, or a torch file whose tensors can be read without "
            "running its code. Save the model's state_dict()."
        )
    return tensors


def _tensors(content: Any, prefix: str, depth: int) -> Iterator[tuple[str, Tensor]]:
    if isinstance(content, Tensor) and prefix:
        yield prefix[:-1], content
    elif isinstance(content, dict) and depth <= _DEEPEST:
        for key, value in content.items():
            yield from _tensors(value, f"{prefix}{key}.", depth + 1)


def model_within(
    tensors: dict[str, Tensor], names: Collection[str], averaged: bool
) -> tuple[str, dict[str, Tensor], list[str]]:
    """Where most of a model's `names` are found, in words, then the tensors there, and those that lie beside them.

    Of two copies, the one called `ema` is the `averaged` one.
    """
    tensors = {
        ".".join(part for part in name.split(".") if part not in _WRAPPERS): each for name, each in tensors.items()
    }
    cuts = ((name[:at], name[at:]) for name in tensors for at in range(len(name)) if not at or name[at - 1] == ".")
    found = Counter(prefix for prefix, rest in cuts if rest in names)
    copies = [prefix for prefix, count in found.items() if count >= 0.9 * max(found.values())] or [""]
    prefix = max(
        copies, key=lambda each: (bool(_AVERAGE.search(each)) - (_BESIDE_THE_AVERAGE in each)) * (2 * averaged - 1)
    )
    others, section = tuple(each for each in copies if each), prefix.partition(".")[0] + "."
    own = {name.removeprefix(prefix): each for name, each in tensors.items() if name.startswith(prefix)}
    beside = [name for name in tensors if not name.startswith(others) and name.startswith(section)]
    rivals = "".join(f", and not from {each.rstrip('.')}" for each in copies if each != prefix and prefix)
    return prefix.rstrip(".") + rivals, own, beside

"""A model's tensors within another program's checkpoint, such as timm's train.py and Lightning write."""

import pickle
import re
import zipfile
from collections import Counter, OrderedDict
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from dualtrain.errors import UserError

_WRAPPERS = ("_orig_mod",)
_DEEPEST = 2
_AVERAGE = re.compile(
    r"(?<![a-z])(ema|swa|avg)(?![a-z])|(EMA|Ema|SWA)(?![a-z])|(?i:teacher|target|momentum|average|shadow)|_k(?!\w)"
)
"""Self-distillation calls its moving average the teacher, the target or the momentum encoder, and MoCo `encoder_k`."""
_OPTIMIZER = re.compile(r"optimi[sz]er")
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


def sections(tensors: dict[str, Tensor], names: Collection[str]) -> tuple[list["Section"], list["Section"]]:
    """The places that hold most of a model's `names`, and then the others that are large enough to hold a model."""
    tensors = {
        ".".join(part for part in name.split(".") if part not in _WRAPPERS): each for name, each in tensors.items()
    }
    cuts = [(name[:at], name[at:]) for name in tensors for at in range(len(name)) if not at or name[at - 1] == "."]
    cuts = [(prefix, rest) for prefix, rest in cuts if not _OPTIMIZER.search(prefix)]
    found, sizes = Counter(prefix for prefix, rest in cuts if rest in names), Counter(prefix for prefix, _ in cuts)
    copies = [prefix for prefix, count in found.items() if count >= 0.9 * max(found.values())]
    others = [prefix for prefix, count in sizes.items() if count >= len(names) / 2 and prefix not in copies]
    return [Section.of(tensors, each, copies) for each in copies], [Section.of(tensors, each, []) for each in others]


@dataclass(frozen=True, eq=False)
class Section:
    """The tensors of a file whose names start alike."""

    name: str
    tensors: dict[str, Tensor]
    """Without that start."""
    beside: list[str]
    """The file's others in the same entry, but for the model's copies."""

    @classmethod
    def of(cls, tensors: dict[str, Tensor], prefix: str, copies: list[str]) -> "Section":
        taken, entry = tuple(each for each in (prefix, *copies) if each), prefix.partition(".")[0] + "."
        own = {name.removeprefix(prefix): each for name, each in tensors.items() if name.startswith(prefix)}
        beside = [name for name in tensors if name.startswith(entry) and not name.startswith(taken)]
        return cls(prefix.rstrip("."), own, beside)

    @property
    def averaging(self) -> int:
        """1 if its name says that it is a moving average, -1 if it says that it is not, and otherwise 0."""
        return bool(_AVERAGE.search(self.name)) - (_BESIDE_THE_AVERAGE in self.name)

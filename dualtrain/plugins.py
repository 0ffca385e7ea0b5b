"""A user's own tasks, models, losses and other functions, by name. Only `--plugin` runs code, never a recipe."""

import importlib.machinery
import importlib.util
import inspect
import linecache
import sys
import threading
import traceback
import zlib
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal, TypeVar, get_args

from dualtrain.arguments import args_of, check_arguments, name_of
from dualtrain.errors import UserError, suggest

Kind = Literal["task", "model", "loss", "metric", "augmentation", "transform", "optimizer", "schedule"]
KEYS: dict[Kind, str] = {
    "task": "task.kind",
    "model": "model.name",
    "loss": "task.loss",
    "metric": "task.metrics",
    "augmentation": "augment.custom",
    "transform": "augment.transforms",
    "optimizer": "train.optimizer",
    "schedule": "train.schedule",
}
# How many arguments each gets by position, and which by name. Any other gets two by position.
_GIVEN: dict[Kind, tuple[int, tuple[str, ...]]] = {
    "model": (0, ("num_classes", "pretrained")),
    "optimizer": (1, ("lr",)),
    "schedule": (1, ()),
}
Plugins = Iterable[str | Path] | str | Path
Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Entry:
    function: Callable[..., Any]
    lower_is_better: bool


# One for the process, like timm's registry. Replicas that are threads load the same files, and then only read.
_ENTRIES: dict[tuple[str, str], Entry] = {}
_LOADED: dict[Path, bytes] = {}
_BY_FILE: dict[Path, dict[tuple[str, str], Entry]] = {}
"""What each file registered when it last ran."""
_RUNNING: list[dict[tuple[str, str], Entry]] = []
_LOCK = threading.RLock()


def register(kind: Kind, name: str | None = None, *, lower_is_better: bool = False) -> Callable[[Function], Function]:
    """A decorator that lets recipes name a function, or a `Task`'s class, by default by its own name."""
    if kind not in get_args(Kind):
        raise UserError(f"dualtrain.register takes one of {', '.join(get_args(Kind))}, not {kind!r}.")

    def decorate(function: Function) -> Function:
        key = kind, name or function.__name__
        if kind == "task":
            if not (isinstance(function, type) and hasattr(function, "has_labels")):
                raise UserError(f"the task {key[1]} must be a class that derives from dualtrain.Task.")
            function.kind = key[1]  # type: ignore[attr-defined]
        for own in _RUNNING:
            if key in own and own[key].function is not function:
                raise UserError(f"the {kind} {key[1]} is registered twice. Rename or remove one.")
        for entries in (_ENTRIES, *_RUNNING):
            entries[key] = Entry(function, lower_is_better)
        return function

    return decorate


def registered(kind: Kind, name: str) -> Entry | None:
    return _ENTRIES.get((kind, name_of(name)))


def require(kind: Kind, name: str, key: str, built_in: Iterable[str] = ()) -> Entry:
    if entry := registered(kind, name):
        return entry
    known = [*built_in, *(other for other_kind, other in _ENTRIES if other_kind == kind)]
    raise UserError(
        f"{key}: there is no {kind} {name}.{suggest(name, known)} If it is your own, give its file with --plugin, "
        "or in Python with plugins=."
    )


def bound(kind: Kind, name: str) -> Callable[..., Any]:
    """A plugin's function, with the arguments that the recipe gives it."""
    function, args = require(kind, name, KEYS[kind]).function, args_of(name)
    return partial(function, **args) if args else function


def check_plugin(kind: Kind, name: str, built_in: Iterable[str] = (), args: dict[str, Any] | None = None) -> None:
    """`args` are for a kind that keeps them in a key of their own."""
    function, what = require(kind, name, KEYS[kind], built_in).function, f"{KEYS[kind]}: {name_of(name)}"
    check_arguments(function, args_of(name) if args is None else args, what, *_GIVEN.get(kind, (2, ())))


def load_plugins(files: Plugins) -> tuple[Path, ...]:
    """Run each file, unless it has run unchanged before. Returns the paths for replicas to load."""
    listed = list(files) if isinstance(files, Iterable) and not isinstance(files, str) else [files]
    if not all(isinstance(file, str | Path) for file in listed):
        raise UserError("plugins takes the paths of Python files. Replicas are other processes, and load them too.")
    paths = tuple(Path(file).expanduser().absolute() for file in listed)
    with _LOCK:
        for path in paths:
            try:
                source = path.read_bytes()
            except OSError as error:
                raise UserError(f"Can't read --plugin {path}: {error.strerror}.") from None
            if _LOADED.get(path) != source:
                _run(path, source)
                _LOADED[path] = source
        owners: dict[tuple[str, str], Path] = {}
        for path in paths:
            for key, entry in _BY_FILE[path].items():
                if (other := owners.setdefault(key, path)) != path and _differ(_BY_FILE[other][key], entry):
                    raise UserError(f"{other} and {path} both register the {' '.join(key)}. Rename one, or give one.")
            _ENTRIES.update(_BY_FILE[path])  # A file of an earlier call may have taken its names since.
    return paths


def loaded_plugins() -> tuple[Path, ...]:
    """The files that this process has run, that still exist and whose names no other has taken since."""
    return tuple(path for path in _LOADED if path.exists() and _BY_FILE[path].items() <= _ENTRIES.items())


def pickled(kind: Kind, name: str, cls: type, fields: dict[str, Any]) -> tuple[Any, ...]:
    """The `__reduce__` of a dataclass that may be a plugin's. A replica unpickles its work before it loads any."""
    files = [path for path in loaded_plugins() if (kind, name) in _BY_FILE[path]]
    if not (files and _ENTRIES[kind, name].function is cls):
        return partial(cls, **fields), ()
    return _unpickled, (kind, name, files, fields)


def _unpickled(kind: Kind, name: str, files: list[Path], fields: dict[str, Any]) -> Any:
    load_plugins(files)
    return require(kind, name, KEYS[kind]).function(**fields)


def own_files() -> set[str]:
    """The files of the user's code: plugin files, and wherever else a function was registered."""
    return {*map(str, _LOADED), *filter(None, (_file_of(entry.function) for entry in _ENTRIES.values()))}


def code_of(names: Iterable[tuple[Kind, str]], files: Iterable[Path] = ()) -> dict[str, str]:
    """The text of these files and of those that register the names. From a notebook, that of the function alone."""
    paths, code = list(files), {}
    for kind, name in names:
        if entry := registered(kind, name):
            if (path := Path(_file_of(entry.function) or "")) in _LOADED:
                paths.append(path)
            else:
                with suppress(OSError, TypeError):
                    code[f"{kind} {name}"] = inspect.getsource(entry.function)
    for path in dict.fromkeys(paths):
        code[str(path) if path.name in code else path.name] = importlib.util.decode_source(_LOADED[path])
    return code


def unused_entries(names: Iterable[tuple[Kind, str]], files: Iterable[Path]) -> list[Path]:
    """The files that register something, but none of the names."""
    used = {_file_of(entry.function) for kind, name in names if (entry := registered(kind, name))}
    registering = {_file_of(entry.function) for entry in _ENTRIES.values()}
    return [path for path in files if str(path) in registering - used]


def _differ(one: Entry, other: Entry) -> bool:
    """Not so where one file imports the other's function, or a file is given by two paths."""
    files = [_file_of(each.function) for each in (one, other)]
    return files[0] is None or files[1] is None or Path(files[0]).resolve() != Path(files[1]).resolve()


def _file_of(function: Callable[..., Any]) -> str | None:
    while isinstance(function, partial):
        function = function.func
    code = getattr(inspect.unwrap(function), "__code__", None)
    return code.co_filename if code else getattr(sys.modules.get(getattr(function, "__module__", "")), "__file__", None)


def _run(path: Path, source: bytes) -> None:
    name = f"dualtrain_plugin_{zlib.crc32(bytes(path))}"
    module = sys.modules[name] = importlib.util.module_from_spec(importlib.machinery.ModuleSpec(name, None))
    module.__file__ = str(path)
    linecache.checkcache(str(path))
    others = {key: entry for key, entry in _ENTRIES.items() if _file_of(entry.function) != str(path)}
    for key in _ENTRIES.keys() - others.keys():
        del _ENTRIES[key]  # What an earlier version of the file registered.
    _RUNNING.append(_BY_FILE.setdefault(path, {}))
    _BY_FILE[path].clear()
    _LOADED.pop(path, None)
    try:
        exec(compile(source, path, "exec"), vars(module))
    except Exception as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        where = f", line {lines[-1]}" if lines else ""
        raise UserError(f"--plugin {path}{where}: {type(error).__name__}: {error}") from error
    finally:
        _RUNNING.pop()

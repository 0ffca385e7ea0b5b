"""Every file that a command writes or deletes. None is lost that dualtrain did not write, or that was edited since.

Each folder that dualtrain writes to has a hidden record, with the name, kind and checksum of all that it wrote there.
"""

import json
import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any

import google_crc32c

from dualtrain.console import warn
from dualtrain.errors import UserError
from dualtrain.system.addresses import is_remote
from dualtrain.system.atomic import atomically, writing

RECORD = ".dualtrain-files.jsonl"
RUN = "a file of a run"
"""The kind of an output that has no other."""
KEPT = ".kept"
"""What is put before the extension of a file that is moved out of the way."""
_ANY_CONTENT = "*"


class Written:
    """What dualtrain has written into a folder, or below it."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._file = folder, folder / RECORD
        self._kinds: dict[str, dict[str, str]] = {}
        """By name and checksum. Earlier versions stay, since a kill may come between the record and the rename."""
        for line in self._file.read_bytes().splitlines() if self._file.is_file() else ():
            with suppress(ValueError, TypeError):  # A kill may tear a line.
                name, checksum, kind = json.loads(line)
                self._kinds.setdefault(name, {})[checksum] = kind

    def __bool__(self) -> bool:
        return bool(self._kinds)

    def knows(self, path: Path) -> bool:
        """Whether dualtrain ever wrote a file of this name."""
        return self._name(path) in self._kinds

    def kind_of(self, path: Path) -> str | None:
        """The kind of a file that is just as dualtrain wrote it, and otherwise None."""
        versions = self._kinds.get(self._name(path))
        if not versions or path.is_symlink() or not path.is_file():
            return None
        return versions.get(_ANY_CONTENT) or versions.get(_checksum(path))

    def is_free(self, path: Path, kind: str) -> bool:
        """Whether nothing is lost if an output of this kind takes its place."""
        is_empty = path.is_file() and not path.is_symlink() and not path.stat().st_size
        return is_empty or not os.path.lexists(path) or self.kind_of(path) == kind

    def note(self, path: Path, kind: str = RUN, *, content: Path | None = None, grows: bool = False) -> None:
        """Record a file, whose bytes may still lie in `content`. One that `grows` is known by its name alone."""
        name, checksum = self._name(path), _ANY_CONTENT if grows else _checksum(content or path)
        if self._kinds.setdefault(name, {}).get(checksum) != kind:
            self._kinds[name][checksum] = kind
            with self._file.open("a", encoding="utf-8") as file:
                file.write("\n" + json.dumps([name, checksum, kind]))

    @contextmanager
    def replacing(self, path: Path, kind: str = RUN) -> Iterator[Path]:
        """Yield a path to write to, which then takes the place of `path`. A user's file there is moved aside."""
        with atomically(path) as partial:
            yield partial
            if not self.is_free(path, kind):
                move_aside(path)
            self.note(path, kind, content=partial)

    def remove(self, path: Path, kind: str = RUN) -> None:
        """Free a name. A user's file there is moved aside."""
        with writing(path):
            path.unlink(missing_ok=True) if self.is_free(path, kind) else move_aside(path)

    def files(self, kind: str) -> list[Path]:
        """The files of a kind that are still as they were written."""
        paths = (self._folder / name for name, versions in self._kinds.items() if kind in versions.values())
        # The record is only a file, and must not name one elsewhere.
        return [
            path for path in paths if self._folder.resolve() in path.resolve().parents and self.kind_of(path) == kind
        ]

    def _name(self, path: Path) -> str:
        return Path(os.path.relpath(path, self._folder)).as_posix()


def check_output(out: str | Path, kind: str, option: str = "--out", inputs: Iterable[object] = ()) -> Path:
    """Refuse, before the work starts, an output that can't be written or whose place holds what would be lost.

    `inputs` are the command's own. Those that are no paths are passed over.
    """
    if is_remote(out):
        raise UserError(f"{option} {out} must be a local file. Write it here, and then upload it.")
    path = Path(out).expanduser()
    path = path.resolve() if path.is_symlink() else path
    if path.is_dir():
        raise UserError(f"{option} {path} is a folder: name a file.")
    given = [Path(each).expanduser() for each in inputs if isinstance(each, str | os.PathLike)]
    if path.exists() and any(os.path.exists(each) and path.samefile(each) for each in given):
        raise UserError(f"{option} {path} is also an input of this command: choose another name.")
    check_writable(path.parent, f"{option} {path}")
    try:
        if (written := Written(path.parent)).is_free(path, kind):
            return path
        other = written.kind_of(path)
    except OSError as error:
        raise UserError(f"Can't write {option} {path}: {error.strerror}.") from None
    unknown = "has changed since dualtrain wrote it" if written.knows(path) else "dualtrain did not write it"
    fault = f"holds {other}" if other else unknown
    raise UserError(f"{option} {path} exists, and {fault}: choose another name, or delete it.")


def check_writable(folder: Path, what: str) -> None:
    """Make the folder, and try writing there, since permissions don't show a read-only or a full disk."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=folder, prefix=".dualtrain-", buffering=0) as file:
            file.write(b"0")
        if (folder / RECORD).exists():
            (folder / RECORD).open("a").close()
    except OSError as error:
        raise UserError(f"Can't write {what}: {error.strerror}.") from None


@contextmanager
def replacing(path: Path, kind: str = RUN) -> Iterator[Path]:
    """`Written.replacing`, with the record in the file's own folder."""
    with writing(path), Written(path.parent).replacing(path, kind) as partial:
        yield partial


def write_text(path: Path, text: str, kind: str = RUN) -> None:
    with replacing(path, kind) as partial:
        partial.write_text(text, encoding="utf-8")


def write_json(path: Path, content: Any) -> None:
    write_text(path, json.dumps(content, indent=2, ensure_ascii=False) + "\n")


def move_aside(path: Path) -> None:
    """Rename a user's file whose name the work under way needs, since a refusal would lose that work."""
    names = (f"{path.stem}{KEPT}{f'-{number}' if number > 1 else ''}{path.suffix}" for number in count(1))
    kept = next(each for each in map(path.with_name, names) if not os.path.lexists(each))
    path.rename(kept)
    warn(f"{path} is not as dualtrain wrote it, so it is kept as {kept.name}.")


def _checksum(path: Path) -> str:
    """It only has to notice an edit, and must be quick on a checkpoint of gigabytes."""
    value = size = 0
    with path.open("rb") as file:
        while block := file.read(2**20):
            value, size = google_crc32c.extend(value, block), size + len(block)
    return f"{size}-{value:08x}"

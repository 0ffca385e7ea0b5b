"""The file that `--out` names. A command replaces only what it wrote itself."""

from collections.abc import Callable
from pathlib import Path

from dualtrain.errors import UserError
from dualtrain.storage.addresses import is_remote


def check_output(out: str | Path, content: str, is_ours: Callable[[bytes], bool], option: str = "--out") -> Path:
    """`is_ours` judges an existing file by its first bytes."""
    if is_remote(out):
        raise UserError(f"{option} {out} must be a local file. Write it here, and then upload it.")
    path = Path(out).expanduser()
    if path.is_dir():
        raise UserError(f"{option} {path} is a folder: name a file.")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.exists():
            with path.open("rb") as file:
                start = file.read(4096)
            if start and not is_ours(start):
                raise UserError(
                    f"{option} {path} exists and holds something other than {content}: choose another name."
                )
    except OSError as error:
        raise UserError(f"Can't write {option} {path}: {error.strerror}.") from None
    return path

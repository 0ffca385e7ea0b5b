"""How a supervisor and its replicas exchange work and results: files in a private folder, which outlive a replica."""

import pickle
import traceback
from pathlib import Path
from typing import Any

from dualtrain.errors import RunError, UserError
from dualtrain.system.atomic import writing


def post(mailbox: Path, name: str, content: Any) -> None:
    draft = mailbox / f"draft-{name}"
    with writing(mailbox):
        draft.write_bytes(pickle.dumps(content))
        draft.rename(mailbox / name)


def post_failure(mailbox: Path, rank: int, error: BaseException) -> None:
    """Call it while `error` is being handled."""
    if not isinstance(error, UserError | RunError):
        error = RunError(f"Replica {rank} failed:\n{traceback.format_exc()}")
    try:
        post(mailbox, f"failure-{rank:06d}", error)
    except RunError:
        traceback.print_exc()


def fetch(path: Path) -> Any:
    return pickle.loads(path.read_bytes())


def raise_first_failure(mailbox: Path) -> None:
    """Later ones only tell of the first one's absence."""
    for failure in sorted(mailbox.glob("failure-*"), key=lambda path: (path.stat().st_mtime_ns, path.name)):
        raise fetch(failure)

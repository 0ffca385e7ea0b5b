"""Where predictions may be written."""

from pathlib import Path

from dualtrain.errors import UserError
from dualtrain.inference.submission import Submission
from dualtrain.runs.folder import RunFolder
from dualtrain.runs.predictions import LEADING_COLUMNS
from dualtrain.storage.outputs import check_output


def predictions_file(out: str | Path, like: Submission | None = None) -> Path:
    path = Path(out).expanduser()
    neighbour = RunFolder(path.parent)
    if (neighbour.is_run() or neighbour.folds()) and path in neighbour.results:
        raise UserError(f"--out {path} belongs to a run: choose another name.")
    if like and path.exists() and Path(like.address).expanduser().resolve() == path.resolve():
        raise UserError(f"--out {path} is the file of --like: choose another name.")
    header = f"{','.join(LEADING_COLUMNS)},score_".encode()
    return check_output(out, "predictions", lambda start: start.startswith(header) or bool(like and like.began(start)))

"""Where predictions may be written."""

from collections.abc import Iterable
from pathlib import Path

from dualtrain.errors import UserError
from dualtrain.runs.folder import RunFolder
from dualtrain.system.outputs import check_output

PREDICTIONS = "predictions"


def predictions_file(out: str | Path, inputs: Iterable[object], option: str = "--out") -> Path:
    """`inputs` are the command's own."""
    path = Path(out).expanduser()
    neighbour = RunFolder(path.parent)
    if (neighbour.is_run() or neighbour.folds()) and path in neighbour.results:  # It may be yet to write it.
        raise UserError(f"{option} {path} belongs to a run: choose another name.")
    return check_output(out, PREDICTIONS, option, inputs)

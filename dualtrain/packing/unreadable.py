"""The files that a pack left out, and how many it may."""

import json
import re
from collections import Counter
from pathlib import Path

from dualtrain.data.parts import Part
from dualtrain.data.roles import words_of
from dualtrain.errors import UserError
from dualtrain.packing.destination import UNREADABLE
from dualtrain.packing.samples import Samples
from dualtrain.system.atomic import atomically

_FAULTS_TO_SHOW = 20
_CLASS_WORDS = {"label", "labels", "target", "class", "cls", "category", "diagnosis", "species", "grade", "split"}
_FEW_VALUES = 20


def check_share(share: float) -> None:
    if type(share) not in (int, float) or not 0 <= share <= 1:
        raise UserError(f"--max-unreadable {share} is not a share from 0 to 1: 0.05 allows 5% of the images.")


def write_list(folder: Path, samples: Samples, reasons: dict[int, str]) -> None:
    if not reasons:
        (folder / UNREADABLE).unlink(missing_ok=True)
        return
    records = (
        {"id": samples.ids[i], "row": samples.rows and samples.rows[i], "file": samples.files[i], "reason": reason}
        for i, reason in reasons.items()
    )
    with atomically(folder / UNREADABLE) as path:
        path.write_text("".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records), "utf-8")


def refuse_lost_class(samples: Samples, reasons: dict[int, str], positions: range, part: Part | None) -> None:
    """The label's column is not known yet, so any column counts that is named like one or has few values."""
    for name, cells in samples.columns.items() if reasons else ():
        whole, here = Counter(cells), Counter(cells[index] for index in positions)
        is_named = bool(set(words_of(name)) & _CLASS_WORDS) and len(whole) < len(cells)
        if not (is_named or len(whole) <= min(_FEW_VALUES, len(cells) / 10)):
            continue
        for value, count in Counter(cells[index] for index in reasons).items():
            # Of a class that all parts lose, one part holds at least its share.
            lost = count == here[value] and count * (part[1] if part else 1) >= whole[value]
            if lost and value and not _is_fraction(value):
                first = next(index for index in reasons if cells[index] == value)
                raise UserError(
                    f"All {count:,} image(s) with {name} {value!r} are unreadable, so that class would be missing:\n  "
                    f"{samples.describe(first)}: {reasons[first]}\nReplace these files or remove "
                    f"{'their rows' if samples.rows else 'them'}, and pack again. It goes on from the work done."
                )


def _is_fraction(cell: str) -> bool:
    """As an amount is, and no class."""
    return re.fullmatch(r"-?\d*\.\d*[1-9]\d*", cell) is not None


def refuse_too_many(folder: Path, samples: Samples, reasons: dict[int, str], total: int, share: float) -> None:
    if len(reasons) < total and len(reasons) / total <= share:
        return
    lines = [f"{samples.describe(index)}: {reason}" for index, reason in reasons.items()][:_FAULTS_TO_SHOW]
    if len(reasons) > len(lines):
        lines.append(f"and {len(reasons) - len(lines):,} more, all in {folder / UNREADABLE}")
    if len(reasons) == total:
        fault, remedy = f"None of the {total:,} images can be read", "Replace them, and pack again."
    else:
        fault = f"{len(reasons):,} of {total:,} images can't be read, more than --max-unreadable {share:g} allows"
        remedy = (
            f"Replace these files, remove {'their rows' if samples.rows else 'them'} or raise --max-unreadable, "
            "and pack again. It goes on from the work done."
        )
    raise UserError(f"{fault}:\n  " + "\n  ".join(lines) + f"\n{remedy}")

"""Columns that only the images' paths state, as train/patient07/1.png states a split and a patient."""

from collections.abc import Callable, Sequence
from functools import cache

import pyarrow as pa
import pyarrow.compute as pc

from dualtrain.data.roles import role_of

PATH_SPLIT, PATH_PATIENT = "path_split", "path_patient"
# More must follow the number, since person_7.jpg is rather the seventh image of a class. The last match is taken.
_PATIENT = (
    r"^(?:.*[/_ -])?(?P<patient>(?:patient|pat|subject|subj|sub|participant|person|donor|case)[ _-]?\d+[/_ -]"
    r"|p\d+/|tcga-\w\w-\w{4}-)"
)


def path_columns(ids: Sequence[pa.Array]) -> dict[str, pa.Array]:
    """`ids` has those of each source."""
    found = {PATH_SPLIT: _splits(ids), PATH_PATIENT: patients_in(pa.concat_arrays(list(ids)))}
    return {name: cells for name, cells in found.items() if cells is not None}


def patients_in(ids: pa.Array) -> pa.Array | None:
    """The patient that each path names. None unless there are several: two may as well be two classes."""
    names = pc.struct_field(pc.extract_regex(pc.utf8_lower(ids), _PATIENT), "patient")
    if pc.count_distinct(names).as_py() < 3:
        return None
    return pc.replace_substring_regex(names, r"[/_ -]", "").fill_null("").cast(pa.string())


def _splits(ids: Sequence[pa.Array]) -> pa.Array | None:
    """By the innermost folder with a name such as `val`, or else by files' names such as val_12.png."""
    role = cache(role_of)

    def innermost(place: str) -> str | None:
        return next(filter(None, map(role, reversed(place.split("/")))), None)

    for unwanted in (r"[^/]*$", r"^.*/|[\d_ -]*(\.\w+)?$"):
        cells = pa.concat_arrays([_roles(each, unwanted, innermost) for each in ids])
        stated = set(pc.unique(cells).to_pylist()) - {""}
        if "training" in stated and len(stated) > 1:
            return cells
    return None


def _roles(ids: pa.Array, unwanted: str, role: Callable[[str], str | None]) -> pa.Array:
    """Blank unless each image of the source has one, since `train` beside `car` and `bus` is a class."""
    blank = pa.repeat("", len(ids))
    # Most sources fail at their first image, and need not be searched.
    if not all(map(role, pc.replace_substring_regex(ids[:1], unwanted, "").to_pylist())):
        return blank
    places = pc.replace_substring_regex(ids, unwanted, "").dictionary_encode()
    roles = list(map(role, places.dictionary.to_pylist()))
    return pa.array(roles, pa.string()).take(places.indices) if all(roles) else blank

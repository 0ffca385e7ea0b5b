"""Samples from a folder, whose subfolders name the classes and perhaps the splits."""

from pathlib import Path

from dualtrain.errors import UserError
from dualtrain.images.files import is_hidden, list_images
from dualtrain.packing.samples import Samples

_SPLITS = {"train", "training", "val", "valid", "validation", "dev", "eval", "test", "testing"}
_TABLES = (".csv", ".tsv", ".parquet", ".pq")


def folder_samples(folder: Path) -> Samples:
    files = list_images(folder)
    parents = [file.split("/")[:-1] for file in files]
    levels = ["split", "label"] if _are_splits({names[0] for names in parents if names}) else ["label"]
    columns = {
        column: [names[depth] if depth < len(names) else "" for names in parents]
        for depth, column in enumerate(levels)
        if any(depth < len(names) for names in parents)
    }
    if columns and len(set(columns.get("label", [])) - {""}) < 2:
        _refuse_if_beside_a_table(folder, next(names[0] for names in parents if names))
    return Samples(folder, files, ids=files, columns=columns)


def _are_splits(names: set[str]) -> bool:
    # One such name among others is a class: `train` beside `car` and `bus`.
    splits = [name for name in names if name.casefold() in _SPLITS]
    return len(splits) >= 2 or len(splits) == len(names)


def _refuse_if_beside_a_table(folder: Path, subfolder: str) -> None:
    """Without this, a folder of labels.csv and images/ would pack with every label `images`."""
    tables = sorted(path for path in folder.iterdir() if path.suffix.lower() in _TABLES and not is_hidden(path.name))
    if tables:
        raise UserError(
            f"{folder} has no class folders, but it has a table. To pack with labels, give "
            f"{' or '.join(map(str, tables))} as SOURCE; for images alone, give {folder / subfolder}."
        )

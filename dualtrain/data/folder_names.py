"""The columns that the images' folders stand for: a class, and perhaps a split."""

from collections import defaultdict
from itertools import groupby

from dualtrain.data.roles import IMAGE_FOLDERS, role_in, role_of
from dualtrain.errors import quoted


def folder_columns(files: list[str], notes: list[str], archived: bool = False) -> dict[str, list[str]]:
    """`files` are POSIX paths. An archive's usually lie in one outer folder, which means nothing."""
    # Unpacking often doubles a folder, as in seg_train/seg_train/.
    parents = [[name for name, _ in groupby(file.split("/")[:-1])] for file in files]
    while _only_wraps(parents, archived):
        parents = [names[1:] for names in parents]
    levels = ["label"]
    if _are_splits(_at(parents, 0)):
        levels, parents = ["split", "label"], _without_image_folders(parents)
    elif len(inner := _at(parents, 1)) > 1 and all(map(role_of, inner)):
        levels = ["label", "split"]
    columns = {
        column: [names[depth] if depth < len(names) else "" for names in parents]
        for depth, column in enumerate(levels)
        if _at(parents, depth)
    }
    if list(columns) == ["split", "label"]:
        columns["label"] = _without_false_classes(columns["split"], columns["label"], notes)
    return columns


def _at(parents: list[list[str]], depth: int) -> set[str]:
    return {names[depth] for names in parents if depth < len(names)}


def _without_image_folders(parents: list[list[str]]) -> list[list[str]]:
    """train/images/cat/ is train/cat/."""
    if not {name.casefold() for name in _at(parents, 1)} <= IMAGE_FOLDERS:
        return parents
    return [[names[0], *names[2:]] if len(names) > 2 else names for names in parents]


def _only_wraps(parents: list[list[str]], archived: bool) -> bool:
    outer = _at(parents, 0)
    if len(outer) != 1 or min(map(len, parents)) < 2:
        return False
    if len(_at(parents, 1)) > 1 and _are_splits(_at(parents, 1)):
        return True
    return not _are_splits(outer) and (archived or min(outer).casefold() in IMAGE_FOLDERS)


def _are_splits(names: set[str]) -> bool:
    # One such name among others is a class: `train` beside `car` and `bus`.
    splits = [name for name in names if role_of(name)]
    roles = set(map(role_in, names))
    return len(splits) >= 2 or len(splits) == len(names) or (None not in roles and len(roles) > 1)


def _without_false_classes(splits: list[str], labels: list[str], notes: list[str]) -> list[str]:
    """A split's only folder is no class if the other splits lack it, as with val/images/."""
    inside = defaultdict(set)
    for split, label in zip(splits, labels, strict=True):
        inside[split].add(label)
    classes = set().union(*(names for names in inside.values() if len(names) > 1))
    flat = {
        split
        for split, (name, *others) in inside.items()
        if name
        and not others
        and name not in classes
        and (name.casefold() in IMAGE_FOLDERS or (classes and role_in(split) != "training"))
    }
    if flat:
        notes.append(
            f"The images in {quoted(f'{split}/{min(inside[split])}/' for split in sorted(flat))} lie in no class's "
            "folder, so their label is empty. Give their labels in data.table, or leave them out with data.where."
        )
    return ["" if split in flat else label for split, label in zip(splits, labels, strict=True)]

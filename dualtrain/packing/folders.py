"""Samples from a folder or an archive. Subfolders name the classes and splits, unless a metadata file does."""

import posixpath
from collections import defaultdict
from pathlib import Path

from dualtrain.data.containers.sidecars import ENDINGS, named_sidecar_columns, sidecar_columns
from dualtrain.data.folder_names import folder_columns
from dualtrain.data.roles import IMAGE_FOLDERS, role_in, words_of
from dualtrain.data.tables.table import parse_table
from dualtrain.errors import UserError, quoted
from dualtrain.images.files import (
    File,
    count_extensions,
    holds_pixels,
    is_of_unknown_kind,
    is_text,
    skipped_notes,
    split_images,
)
from dualtrain.packing.archives import Archive
from dualtrain.packing.samples import Samples

TABLES = (".csv", ".tsv", ".parquet", ".pq", ".jsonl")
_METADATA = ("metadata.jsonl", "metadata.csv", "metadata.parquet")
_NO_CLASSES = {"mask", "label", "annotation", "segmentation", "embedding", "feature", "depth", "preview", "thumbnail"}
_NO_CLASSES |= {"doc", "paper", "model", "weight", "checkpoint", "cache", "raw", "video", "meta", "metadata"}
"""Words in the names of folders that lie beside the classes."""
_OF_A_PROJECT = {"note", "code", "script", "src", "tool", "util", "lib", "bin", "notebook", "config", "log", "venv"}
_OF_A_PROJECT |= {"env", "pycache", "result", "output", "run", "backup", "tmp", "misc", "gt", "ann", "anno", "info"}
"""Further such words, for folders whose files are not known to hold pixels."""
_FEW_NOTES = 2


def tree_samples(
    source: Path, files: dict[str, File], archive: Archive | None = None, wanted: tuple[str, ...] = ()
) -> Samples:
    """`files` are by their POSIX paths from the source. `wanted` is as in `split_images`."""
    images, others = split_images(source, files, wanted)
    notes: list[str] = []
    has_classes = len(set(folder_columns(images, [], archived=archive is not None).get("label", []))) > 1
    rows, used = _metadata_rows(source, files, images, others, notes, strict=not has_classes)
    if archive and not rows:
        rows, used = _sidecar_rows(source, files, images)
    columns = folder_columns(images, [] if rows else notes, archived=archive is not None)
    unread = [name for name in others if name not in used]
    if rows:
        columns = _merged(columns, [rows.get(name, {}) for name in images])
    elif len(set(columns.get("label", [])) - {""}) < 2:
        _mention_tables(source, unread, next((name.split("/")[0] for name in images if "/" in name), None), notes)
    if not rows:
        _refuse_skipped_classes(source, images, unread, archive is not None)
        _refuse_unknown_classes(source, files, images, unread, archive is not None)
    notes += skipped_notes(source, count_extensions(unread))
    return Samples(source, images, ids=images, columns=columns, archive=archive, notes=notes)


def _refuse_skipped_classes(source: Path, images: list[str], unread: list[str], archived: bool) -> None:
    if not (skipped := list(filter(holds_pixels, unread))):
        return
    labels = folder_columns(images + skipped, [], archived).get("label", [])
    if not (packed := set(labels[: len(images)]) - {""}):
        return
    for name, label in zip(skipped, labels[len(images) :], strict=True):
        if label and label not in packed and not _has_word(label, _NO_CLASSES):
            raise _lost_class(source, label, name)


def _refuse_unknown_classes(
    source: Path, files: dict[str, File], images: list[str], unread: list[str], archived: bool
) -> None:
    """Stop for a folder beside the classes in which most files are of an unknown kind, and are not a few texts."""
    if not any(map(is_of_unknown_kind, unread)):
        return
    own = folder_columns(images, [], archived).get("label", [])
    packed = set(own)
    if not {label.casefold() for label in packed} - {"", *IMAGE_FOLDERS}:
        return
    # The folders that hold the classes, such as train/ and val/.
    homes = {f"/{name}".partition(f"/{label}/")[0] + "/" for name, label in zip(images, own, strict=True) if label}
    folders = defaultdict(list)
    for home in homes:
        for name in unread:
            label, slash, _ = f"/{name}"[len(home) :].partition("/")
            if f"/{name}".startswith(home) and slash and label not in packed:
                folders[label].append(name)
    for label, names in sorted(folders.items()):
        unknown = sorted(filter(is_of_unknown_kind, names))
        if 2 * len(unknown) < len(names) or _has_word(label, _NO_CLASSES | _OF_A_PROJECT):
            continue
        if max(count_extensions(unknown).values()) > _FEW_NOTES or not all(is_text(files[name]) for name in unknown):
            raise _lost_class(source, label, unknown[0])


def _has_word(label: str, words: set[str]) -> bool:
    return any(word.removesuffix("s") in words for word in words_of(label))


def _lost_class(source: Path, label: str, name: str) -> UserError:
    return UserError(
        f"The whole class {label} of {source} would be left out: its files, such as {name}, are not of the "
        "kind that is packed. Convert them, or move that folder away."
    )


def _merged(by_folders: dict[str, list[str]], rows: list[dict[str, str]]) -> dict[str, list[str]]:
    names = dict.fromkeys(name for row in rows for name in row)
    given = {name.casefold() for name in names}
    kept = {
        name: cells
        for name, cells in by_folders.items()
        if name not in given and (name == "split" or len(set(cells)) > 1)
    }
    return kept | {name: [row.get(name, "") for row in rows] for name in names}


def _metadata_rows(
    source: Path, files: dict[str, File], images: list[str], others: list[str], notes: list[str], strict: bool
) -> tuple[dict[str, dict[str, str]], set[str]]:
    """Hugging Face's layout: each metadata file names images from its own folder, in `file_name`.

    Unless `strict`, a row that names no image is only noted.
    """
    rows: dict[str, dict[str, str]] = {}
    used, known, by_name, faults = set(), set(images), defaultdict(list), []
    for image in images:
        by_name[posixpath.basename(image)].append(image)
    for name in (name for name in others if posixpath.basename(name).lower() in _METADATA):
        try:
            data = files[name].read_bytes()
        except OSError as error:
            raise UserError(f"Can't read {source / name}: {error.strerror}.") from None
        if b"file_name" not in data:
            continue
        table = parse_table(source / name, data)
        for place, cell in enumerate(table.columns.get("file_name", [])):
            image = posixpath.normpath(posixpath.join(posixpath.dirname(name), cell.replace("\\", "/")))
            if image not in known and len(by_name[cell]) == 1:
                image = by_name[cell][0]
            if image not in known or image in rows:
                fault = "again" if image in rows else "but there is no such image"
                faults.append(f"{table.path}, row {table.rows[place]}, names {cell!r} {fault}.")
                continue
            rows[image] = {column: cells[place] for column, cells in table.columns.items()}
            used.add(name)
    if faults and strict:
        raise UserError(f"{faults[0]} Mend or remove that row.")
    if faults:
        notes.append(f"{faults[0]} {len(faults):,} such rows are not used.")
    if rows and (missing := [name for name in images if name not in rows]):
        # A test set has no labels, and class folders give theirs unless the metadata take their place.
        splits = dict(zip(images, folder_columns(images, []).get("split", []), strict=False))
        described = {splits.get(name) for name in rows}
        unlabelled = [
            name for name in missing if splits.get(name) in described and role_in(splits.get(name, "")) != "test"
        ]
        if unlabelled and (strict or any(column.casefold() == "label" for row in rows.values() for column in row)):
            raise UserError(
                f"{len(unlabelled):,} images of {source} have no row in a metadata file, unlike the others, and would "
                f"have no label: {quoted(unlabelled, 3)}. Add their rows, or move them away."
            )
        notes.append(
            f"{len(missing):,} images have no row in a metadata file, so their cells are empty: {quoted(missing, 3)}."
        )
    return rows, used


def _sidecar_rows(
    source: Path, files: dict[str, File], images: list[str]
) -> tuple[dict[str, dict[str, str]], set[str]]:
    """A WebDataset's: KEY.json or KEY.cls beside KEY.jpg."""
    rows, used = {}, set()
    for image in images:
        names = {ending: name for ending in ENDINGS if (name := f"{posixpath.splitext(image)[0]}.{ending}") in files}
        if names.keys() - {"txt"}:
            parts = {ending: files[name].read_bytes() for ending, name in names.items()}
            try:
                rows[image] = named_sidecar_columns(parts) | sidecar_columns(parts)
            except (ValueError, RecursionError) as error:
                raise UserError(f"The label of {image} in {source} is not UTF-8 text or JSON ({error}).") from None
            used |= set(names.values())
    return rows, used


def _mention_tables(source: Path, unread: list[str], subfolder: str | None, notes: list[str]) -> None:
    """Without this, a folder of labels.csv and images/ would pack with every label `images`."""
    tables = [name for name in unread if name.lower().endswith(TABLES) and ("/" not in name or source.is_file())]
    if not tables:
        return
    give = (
        f"{'unpack it, and ' if source.is_file() else ''}give "
        f"{' or '.join(str(source / name) if source.is_dir() else name for name in tables[:5])} as SOURCE"
    )
    found = f"{source} has no class folders, but it has a table. To pack with labels, {give}"
    if subfolder is None or source.is_file():
        notes.append(f"{found}.")
    else:
        raise UserError(f"{found}; for images alone, give {source / subfolder}.")

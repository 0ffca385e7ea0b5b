"""Samples from a table: which column names the images, in which folder, and each row's file."""

import os
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from dualtrain.data.indexed import find_column
from dualtrain.data.tables.table import Table
from dualtrain.errors import UserError
from dualtrain.images.files import is_hidden
from dualtrain.packing.lookup import FileLookup
from dualtrain.packing.samples import Samples
from dualtrain.packing.templates import channel_templates, fill_template, is_template, lone_column

_IMAGE_COLUMNS = {
    stem + ending
    for stem in ("image", "img", "file", "imagefile", "photo", "picture")
    for ending in ("", "id", "name", "path")
} | {"path", "fname"}
_CELLS_TO_TRY = 50
_FAULTS_TO_SHOW = 20


def table_samples(table: Table, images: Path | None, image_column: str | None) -> Samples:
    if image_column not in table.columns and (templates := channel_templates(image_column, [])):
        return _by_channel(table, images, templates)
    source_columns, columns = table.columns, list(table.columns)
    if image_column is not None and is_template(image_column, table):
        columns = [image_column]
        table = replace(table, columns={image_column: fill_template(image_column, table)})
    elif image_column is not None:
        columns = [find_column(image_column, columns, table.path)]
    if images is not None and not images.is_dir():
        raise UserError(f"--images {images} is not a folder. Give the folder that holds the images.")
    try:
        lookup, column = _locate(table, columns, images)
        files = _files(table, column, lookup)
    except UserError:
        if not (spread := _spread(table, columns, images or table.path.parent)):
            raise
        lookup, column = spread
        files = _files(table, column, lookup)
    cells = files if "*" in column and column not in source_columns else table.columns[column]
    if lookup.find(column) and column not in cells and not _sounds_like_images(column):
        raise UserError(
            f"{table.path} has no header that fits its rows: row {table.header_row} names the image "
            f"{column}. Put a row with a name for every column above the first image."
        )
    return Samples(lookup.folder, files, cells, source_columns, column, table.rows)


def _by_channel(table: Table, images: Path | None, templates: tuple[str, ...]) -> Samples:
    """The id is the cell that the paths are built from, or else the first path."""
    first = table_samples(table, images, templates[0])
    more = [table_samples(table, first.folder, template).files for template in templates[1:]]
    column = lone_column(templates[0])
    ids = table.columns[find_column(column, list(table.columns), table.path)] if column else first.ids
    return replace(first, ids=ids, image_column=",".join(templates), more_files=more)


def _locate(table: Table, columns: list[str], images: Path | None) -> tuple[FileLookup, str]:
    """The one folder and column in which cells name files."""
    groups = [[images]] if images else _folders_beside(table.path)
    for folders in groups:
        lookups = [FileLookup(folder) for folder in folders]
        shares = {(lookup, name): _share_found(table.columns[name], lookup) for lookup in lookups for name in columns}
        best = max(shares.values(), default=0)
        if best:
            return _only(table, [pair for pair, share in shares.items() if share > best / 2])
    likely = columns if len(columns) == 1 else [name for name in columns if _sounds_like_images(name)]
    if images and len(likely) == 1:
        return FileLookup(images), likely[0]
    where = f"in {images}" if images else f"in {table.path.absolute().parent} or a folder in it"
    first_row = ", ".join(f"{name} ({table.columns[name][0][:60]})" for name in columns)
    raise UserError(
        f"No cell of {table.path} names an image {where}. The columns tried, with their first cells: "
        f"{first_row}. Give the images' folder with --images and the column with --image-column, "
        "or a path built from columns, as in --image-column '{patient_id}/{image_id}'."
    )


def _spread(table: Table, columns: list[str], root: Path) -> tuple[FileLookup, str] | None:
    """The column whose images lie in several folders, nearly each in one place. Masks named alike rule that out."""
    lookup, pairs = FileLookup(root, below=True), []
    for name in columns:
        cells = table.columns[name]
        if len(set(cells)) > len(cells) / 2 and _share_found(cells, lookup) > 0.9:
            found = [lookup.find(cell) for cell in cells]
            starts = {
                each[0].rsplit("/", cell.replace("\\", "/").count("/") + 1)[0]
                for cell, each in zip(cells, found, strict=True)
                if each and "/" in each[0]
            }
            if starts and sum(len(each) > 1 for each in found) < len(cells) / 10:
                pairs.append((lookup, name))
    return _only(table, pairs) if pairs else None


def _folders_beside(table: Path) -> list[list[Path]]:
    """The folders that their names recommend, then the others, so that images/ wins over masks/."""
    home, stem = table.parent, table.stem.casefold()
    names = {"images", "image", "imgs", "img", stem, f"{stem}_images", f"{stem}-images"}
    try:
        folders = sorted(path for path in home.iterdir() if not is_hidden(path.name) and os.path.isdir(path))
    except OSError:
        folders = []
    named = [folder for folder in folders if folder.name.casefold() in names]
    others = [folder for folder in folders if folder not in named]
    nested = [folder / table.stem for folder in folders if os.path.isdir(folder / table.stem)]
    # A link to a folder beside it is the same choice, not a second one.
    return [list({path.resolve(): path for path in group}.values()) for group in ([home, *named], others + nested)]


def _share_found(cells: list[str], lookup: FileLookup) -> float:
    sample = cells[:: max(1, len(cells) // _CELLS_TO_TRY)]
    # Distinct cells, or labels 0 and 1 would pass for the files 0.jpg and 1.jpg.
    return sum(bool(lookup.find(cell)) for cell in set(sample)) / len(sample)


def _sounds_like_images(column: str) -> bool:
    return "".join(filter(str.isalnum, column.casefold())) in _IMAGE_COLUMNS


def _only(table: Table, pairs: list[tuple[FileLookup, str]]) -> tuple[FileLookup, str]:
    pairs = [pair for pair in pairs if _sounds_like_images(pair[1])] or pairs
    columns = list(dict.fromkeys(column for _, column in pairs))
    if len(columns) > 1:
        raise UserError(
            f"The columns {' and '.join(columns)} of {table.path} each name files. Choose with --image-column."
        )
    if len(pairs) > 1 and not all(os.path.isabs(cell) for cell in table.columns[columns[0]] if cell):
        folders = " and in ".join(str(lookup.folder) for lookup, _ in pairs)
        raise UserError(
            f"The images of {table.path} are found in {folders}. Choose with --images, or name several with a *, as "
            f"in --image-column 'part_*/{{{columns[0]}}}'."
        )
    return pairs[0]


def _files(table: Table, column: str, lookup: FileLookup) -> list[str]:
    files, faults = [], []
    rows_by_file = defaultdict(list)
    for row, cell in zip(table.rows, table.columns[column], strict=True):
        found = lookup.find(cell) if cell else []
        if len(found) == 1:
            files.append(found[0])
            rows_by_file[os.path.normpath(found[0])].append(row)
        elif found:
            faults.append(f"row {row}: {cell} may be {' or '.join(found)}; write the whole name")
        else:
            faults.append(f"row {row}: no file for {cell}" if cell else f"row {row}: the cell is empty")
    faults += [
        f"rows {', '.join(map(str, rows[:_FAULTS_TO_SHOW]))}: duplicates, each names {file}"
        for file, rows in rows_by_file.items()
        if len(rows) > 1
    ]
    if faults:
        more = [f"and {len(faults) - _FAULTS_TO_SHOW:,} more"] if len(faults) > _FAULTS_TO_SHOW else []
        raise UserError(
            f"Each row of {table.path} must name its own image in {lookup.folder}, in column {column}:\n  "
            + "\n  ".join(faults[:_FAULTS_TO_SHOW] + more)
            + "\nMend or remove these rows, or give another --images or --image-column."
        )
    return files

"""The samples of a source: a table, a folder, an archive, or Parquet with images. Content decides, not the name."""

import os
from pathlib import Path

from dualtrain.data.containers.finding import container_files
from dualtrain.data.containers.kinds import START_BYTES, Kind, kind_of
from dualtrain.data.shards import is_shard_set
from dualtrain.data.tables.table import read_table
from dualtrain.dataframes import Frame, is_frame
from dualtrain.errors import UserError
from dualtrain.images.files import File, is_image, is_lone_image, list_files
from dualtrain.packing.archives import ArchivedFile, Tar, Zip
from dualtrain.packing.embedded import count_rows, embedded_samples, image_columns
from dualtrain.packing.folders import tree_samples
from dualtrain.packing.matching import table_samples
from dualtrain.packing.samples import Samples
from dualtrain.system.addresses import checked, is_remote

_EXPECTED = "Give a CSV, TSV, JSON Lines or Parquet table, or a folder, zip or tar of images."
_SPREADSHEETS = (".xlsx", ".xls", ".ods", ".numbers")


def list_samples(
    source: Path | Frame, images: Path | None, image_column: str | None, wanted: tuple[str, ...] = ()
) -> Samples:
    """List the samples of a table, folder or archive. In a folder, the `wanted` extensions go before any others."""
    if is_frame(source):
        return table_samples(read_table(source), images, image_column)
    for place in (source, images):
        if place is not None and is_remote(place):
            raise UserError(f"{checked(place)} is remote, and raw images are read from a disk. Download or mount it.")
    if not os.path.exists(source):
        raise UserError(f"{source} does not exist. {_EXPECTED}")
    if source.is_dir():
        return _folder_samples(source, images, image_column, wanted)
    kind = _kind(source)
    if source.suffix.lower() in _SPREADSHEETS or (kind in (None, "compressed") and is_lone_image(source)):
        raise UserError(
            f"dualtrain does not take a {source.suffix or 'lone image'} file such as {source} here. {_EXPECTED}"
        )
    if kind == "tfrecord":
        raise _needs_no_packing(source)
    if kind == "parquet" and images is None and (inside := image_columns(source)) and image_column in (None, *inside):
        return embedded_samples(source, {source.name: source}, image_column)
    if kind in (None, "parquet") and not (kind is None and source.suffix.lower() in (".tar", ".zip")):
        return table_samples(read_table(source), images, image_column)
    _refuse_options(source, "an archive", images, image_column)
    archive = Zip(source) if (kind or source.suffix.lower()[1:]) == "zip" else Tar(source, kind == "compressed")
    if "[Content_Types].xml" in archive.names:
        raise UserError(f"{source} is a spreadsheet or a document. Save it as CSV UTF-8.")
    return tree_samples(source, {name: ArchivedFile(archive, name) for name in archive.names}, archive)


def _kind(file: Path) -> Kind | None:
    if not file.is_file():  # A pipe can be read only once.
        return None
    try:
        with file.open("rb") as opened:
            return kind_of(opened.read(START_BYTES))
    except OSError as error:
        raise UserError(f"Can't read {file}: {error.strerror}.") from None


def _folder_samples(folder: Path, images: Path | None, image_column: str | None, wanted: tuple[str, ...]) -> Samples:
    if is_shard_set(folder):
        raise UserError(f"{folder} is packed already. {_EXPECTED}")
    paths = {name: folder / name for name in list_files(folder)}
    parquets = {
        name: path for name, path in paths.items() if name.lower().endswith((".parquet", ".pq")) and image_columns(path)
    }
    # Beside image files, Parquet is the data set only if those are fewer, such as a README's pictures.
    if parquets and images is None and count_rows(parquets.values()) >= sum(map(is_image, paths.values())):
        return embedded_samples(folder, parquets, image_column)
    _refuse_options(folder, "a folder", images, image_column)
    if not any(map(is_image, paths.values())) and container_files(str(folder)):
        raise _needs_no_packing(folder)
    files: dict[str, File] = {**paths}
    return tree_samples(folder, files, wanted=wanted)


def _needs_no_packing(source: Path) -> UserError:
    return UserError(
        f"{source} holds TFRecords or tars, which need no packing: name it in data.path. A single tar can be packed "
        "too."
    )


def _refuse_options(source: Path, kind: str, images: Path | None, image_column: str | None) -> None:
    if images is not None or image_column is not None:
        option = "--images" if images is not None else "--image-column"
        raise UserError(f"{option} goes with a table, and {source} is {kind}. Give the table, or drop it.")

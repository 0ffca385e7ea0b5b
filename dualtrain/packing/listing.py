"""The samples of a source, be it a table or a folder."""

import os
from pathlib import Path

from dualtrain.data.shards import is_shard_set
from dualtrain.data.tables.table import read_table
from dualtrain.errors import UserError
from dualtrain.images.codecs import EXTENSIONS
from dualtrain.packing.folders import folder_samples
from dualtrain.packing.matching import table_samples
from dualtrain.packing.samples import Samples
from dualtrain.storage.addresses import checked, is_remote


def list_samples(source: Path, images: Path | None, image_column: str | None) -> Samples:
    expected = "Give a CSV, TSV or Parquet table, or a folder of images."
    for place in (source, images):
        if place is not None and is_remote(place):
            raise UserError(f"{checked(place)} is remote, and raw images are read from a disk. Download or mount it.")
    if not os.path.exists(source):
        raise UserError(f"{source} does not exist. {expected}")
    if source.suffix.lower() in (*EXTENSIONS, ".xlsx", ".xls", ".zip", ".gz") and source.is_file():
        raise UserError(f"pack does not take a {source.suffix} file such as {source}. {expected}")
    if not source.is_dir():
        return table_samples(read_table(source), images, image_column)
    if is_shard_set(source):
        raise UserError(f"{source} is packed already. {expected}")
    if images is not None or image_column is not None:
        option = "--images" if images is not None else "--image-column"
        raise UserError(f"{option} goes with a table, and {source} is a folder. Give the table, or drop it.")
    return folder_samples(source)

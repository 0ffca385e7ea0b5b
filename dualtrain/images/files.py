"""Listing the images below a folder, and counting what else is there."""

import io
import os
import posixpath
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import IO, Any, Protocol

import numpy as np

from dualtrain.errors import UserError, shortened
from dualtrain.images.formats import (
    ARRAY_EXTENSIONS,
    EXTENSIONS,
    SLIDE_EXTENSIONS,
    is_dicom,
    looks_like_image,
    split_extension,
)
from dualtrain.images.npy import load_array

# Listed although nothing here reads them: they are then reported by name instead of going missing.
_OTHER_IMAGES = (".heic", ".heif", ".jxl")
_UNREAD_PIXELS = (
    *(".npz", ".h5", ".hdf5", ".mat", ".nc", ".pt", ".nrrd", ".mha", ".mhd", ".mrc", ".fits", ".fit"),
    *(".nd2", ".lif", ".lsm", ".oib", ".ims", ".img", ".exr", ".hdr", ".j2k", ".tga", ".psd", ".svg", ".pdf"),
    *(".raw", ".dng", ".cr2", ".cr3", ".nef", ".arw", ".raf", ".orf", ".rw2", ".mp4", ".mov", ".avi", ".mkv", ".webm"),
    *(".j2c", ".jpx", ".jpf", ".jxr", ".jls", ".pcx", ".dds", ".qoi", ".pfm", ".pam", ".xcf", ".eps", ".pef", ".srw"),
    *(".hdf", ".he5", ".grib", ".grib2", ".fts", ".mgz", ".mnc", ".dm3", ".dm4", ".vsi", ".oir", ".oif", ".zvi"),
    *(".stk", ".isyntax", ".kfb", ".m4v", ".mpg", ".mpeg", ".wmv", ".mts", ".3gp"),
)
"""Files that may be samples, although nothing here reads them."""
_NO_SAMPLES = re.compile(
    r"\.(txt|md|rst|tex|bib|rtf|log|html?|css|docx?|odt|pptx?|xlsx?|ods|pages|numbers|key"
    r"|[ct]sv|jsonl?|geojson|xml|ya?ml|toml|ini|cfg|conf|lock|names|cls|labels?|ann|xmp|aae|lrcat|url|lnk"
    r"|parquet|pq|arrow|feather|db|sqlite3?|shp|shx|dbf|prj|gpkg|kml|gpx|roi|md5|sha\d*|bak|tmp|cache|ico|[ot]tf"
    r"|py[cdi]?|ipynb|sh|bat|ps1|r|rmd|m|jl|lua|[jt]s|c|cc|cpp|cu|h|hpp|rs|go|java|jar|ijm|groovy|sql|o|so|dll|exe"
    r"|pth|ckpt|onnx|safetensors|pkl|pickle|joblib|zip|tar|t?gz|bz2|xz|zst|7z|rar)$"
)
"""Notes, annotations, tables, code, weights and archives."""
_MASK_VALUES = 32
_SYSTEM_FILES = ("__macosx", "thumbs.db", "desktop.ini", "dicomdir")


class File(Protocol):
    """A path, or a member of an archive."""

    @property
    def name(self) -> str: ...

    def read_bytes(self) -> bytes: ...

    def open(self, mode: Any) -> IO[Any]: ...

    def stat(self) -> os.stat_result: ...


def beside(file: File, name: str) -> File | None:
    """The file of this name in the same folder of a disk or an archive, if there is one."""
    if isinstance(file, Path):
        return file.parent / name if os.path.isfile(file.parent / name) else None
    return file.beside(name) if hasattr(file, "beside") else None


def has_folder(file: File) -> bool:
    """Whether `beside` can find anything, as it can't for bytes in memory."""
    return isinstance(file, Path) or hasattr(file, "beside")


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name.casefold() in _SYSTEM_FILES


def is_image(file: File) -> bool:
    """Whether a file is an image, by its extension.

    A file without one, or named by a UID such as 1.2.840.7, is judged by its content.
    """
    if file.name.lower().endswith(EXTENSIONS + _OTHER_IMAGES):
        return True
    return _is_bare(file, looks_like_image)


def is_lone_image(file: Path) -> bool:
    return is_image(file) or file.name.lower().endswith(ARRAY_EXTENSIONS + SLIDE_EXTENSIONS)


def list_files(folder: Path) -> list[str]:
    """The sorted POSIX paths of all that is not hidden below a folder."""
    try:
        return sorted(_walk(folder, "", frozenset()))
    except OSError as error:
        raise UserError(f"Can't list {error.filename}: {error.strerror}.") from error


def split_images(source: Path, files: dict[str, File], wanted: tuple[str, ...] = ()) -> tuple[list[str], list[str]]:
    """The names of the images, of which there is at least one, and those of the other files.

    Files with the `wanted` extensions go before any others. Otherwise arrays and slides count only if alone.
    """

    def ending(extensions: tuple[str, ...]) -> dict[str, None]:
        return {name: None for name in files if name.lower().endswith(extensions)}

    images = ending(wanted)
    if ".dcm" in wanted:  # Scanners often give no extension.
        images = {name: None for name, file in files.items() if name in images or _is_bare(file, is_dicom)}
    images = images or {name: None for name, file in files.items() if is_image(file)}
    images = images or ending(ARRAY_EXTENSIONS + SLIDE_EXTENSIONS)
    others = [name for name in files if name not in images]
    if not images:
        found = f", only {by_extension(count_extensions(others))}" if others else ""
        raise UserError(f"{source} holds no images{found}. Give a folder with {', '.join(EXTENSIONS)} files.")
    unread = [name for name in _unread_samples(images, others) if not name.lower().endswith(EXTENSIONS)]
    originals = sum(name.lower().endswith(ARRAY_EXTENSIONS + SLIDE_EXTENSIONS) for name in unread)
    if len(unread) > len(images) or originals == len(images):  # Then each has a preview.
        raise UserError(
            f"Most of {source} would be left out: beside {by_extension(count_extensions(images))}, it holds "
            f"{by_extension(count_extensions(unread))}, such as {unread[0]}. Move away the files that are no samples, "
            "or give a table that names those that are. Slides take --mpp."
        )
    if not ending(wanted):
        _refuse_previews(source, files, images, others)
    for name in images:
        try:
            name.encode()
        except UnicodeEncodeError:
            raise UserError(f"The name of {os.fsencode(source / name)!r} is not UTF-8. Rename it.") from None
    return list(images), others


def _is_bare(file: File, has_content: Callable[[IO[bytes]], bool]) -> bool:
    """Whether a file has no extension, and content of some kind."""
    if _extension(file.name) or (isinstance(file, Path) and not file.is_file()):
        return False
    try:
        with file.open("rb") as opened:
            return has_content(opened)
    except OSError:
        return True  # It is then reported as unreadable instead of going missing.


def _refuse_previews(source: Path, files: dict[str, File], images: Collection[str], others: list[str]) -> None:
    """Stop if a good share of the images has an array of the same name, which may be the data that it previews."""
    if not (arrays := [name for name in others if name.lower().endswith(ARRAY_EXTENSIONS)]):
        return
    by_stem = {posixpath.splitext(name)[0]: name for name in images}
    twins = [name for name in arrays if posixpath.splitext(name)[0] in by_stem]
    if 4 * len(twins) <= len(images):
        return
    if name := next((name for name in twins[:: -(-len(twins) // 8)] if _may_be_a_sample(files[name])), None):
        raise UserError(
            f"{len(twins):,} image(s) of {source} have an array of the same name, as {name} lies beside "
            f"{by_stem[posixpath.splitext(name)[0]]}, and either may be the sample. Move away the .npy files or the "
            "previews, or give a table that names the files that are meant."
        )


def _may_be_a_sample(array: File) -> bool:
    """Whether it is more than a vector, a list of points or boxes, or a mask."""
    try:
        values = load_array(io.BytesIO(array.read_bytes()))
    except (OSError, ValueError, EOFError):
        return False
    if not isinstance(values, np.ndarray) or values.dtype.kind not in "uif":
        return False
    return sum(side > 5 for side in values.shape) > 1 and len(np.unique(values)) > _MASK_VALUES


def holds_pixels(name: str) -> bool:
    return name.lower().endswith(EXTENSIONS + ARRAY_EXTENSIONS + SLIDE_EXTENSIONS + _OTHER_IMAGES + _UNREAD_PIXELS)


def is_of_unknown_kind(name: str) -> bool:
    """Whether its extension is neither one of pixels, nor one of the files that usually lie beside them."""
    return bool(_extension(name)) and not (holds_pixels(name) or _NO_SAMPLES.match(_extension(name)))


def is_text(file: File) -> bool:
    try:
        with file.open("rb") as opened:
            return not re.search(rb"[\0-\x08\x0e-\x1a]", opened.read(1024))
    except OSError:
        return False


def _unread_samples(images: Iterable[str], others: list[str]) -> list[str]:
    """Of the other files, those with pixels that are not named after an image, as its mask or its raw file would be."""
    if not (found := list(filter(holds_pixels, others))):
        return []
    stems = set(map(_stem, images))

    def is_named_after_one(name: str) -> bool:
        return bool({_stem(name), re.sub(r"[-_][A-Za-z]+$", "", _stem(name))} & stems)

    return [name for name in found if name.lower().endswith(SLIDE_EXTENSIONS) or not is_named_after_one(name)]


def _stem(name: str) -> str:
    return posixpath.splitext(posixpath.basename(name).removesuffix(".gz"))[0]


def count_extensions(names: Iterable[str]) -> Counter[str]:
    return Counter(_extension(name) or "without an extension" for name in names)


def by_extension(counts: Counter[str]) -> str:
    listed = ", ".join(f"{count:,} {shortened(extension, 30)}" for extension, count in counts.most_common(10))
    return listed + ", and others" * (len(counts) > 10)


def skipped_notes(source: str | Path, counts: Counter[str]) -> list[str]:
    return (
        [f"Skipped {counts.total():,} file(s) of {source} that are not images: {by_extension(counts)}."]
        if counts
        else []
    )


def _extension(name: str) -> str:
    extension = split_extension(name)[1].lower()
    return "" if extension[1:].isdigit() else extension


def _walk(folder: Path, prefix: str, above: frozenset[Path]) -> Iterator[str]:
    # Data sets are often assembled from links, so they are followed, but not round a loop.
    real = folder.resolve()
    if real in above:
        return
    with os.scandir(folder) as scan:
        entries = [entry for entry in scan if not is_hidden(entry.name)]
    for entry in entries:
        if entry.is_dir():
            yield from _walk(folder / entry.name, f"{prefix}{entry.name}/", above | {real})
        else:
            yield prefix + entry.name

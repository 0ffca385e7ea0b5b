"""An OME-TIFF whose planes lie in several files, or whose metadata lie in another file."""

import io
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from xml.etree import ElementTree

from tifffile import TiffFile

from dualtrain.images.files import File, beside, has_folder
from dualtrain.images.shapes import UnreadableImage


class OutOfReach(UnreadableImage):
    """The file is read as bytes alone, so the other files of its set can't be looked for."""


@dataclass(frozen=True)
class FileSet:
    xml: str
    """The metadata of only those images that have planes in the given file. A plate's other wells are other samples."""
    names: tuple[str, ...]
    """Of all the files with planes of those images, sorted."""
    sizes: dict[str, int]
    """Of the first image, by the letters C, Z and T."""
    images: int

    @classmethod
    def of(cls, tiff: TiffFile, file: File) -> "FileSet | None":
        """The set of files that an OME-TIFF belongs to. None for a file that is whole in itself."""
        if not (text := tiff.ome_metadata) or not ("FileName" in text or "BinaryOnly" in text):
            return None
        try:
            root = ElementTree.fromstring(text)
        except ElementTree.ParseError:
            return None
        own = root.get("UUID")
        if (pointer := root.find("{*}BinaryOnly")) is not None:
            root = ElementTree.fromstring(_metadata_in(_other(file, pointer.get("MetadataFile", ""))))
        elif own and all(link.text == own for link in root.iterfind(".//{*}TiffData/{*}UUID")):
            return None
        names = {file.name}
        for image in root.findall("{*}Image"):
            links = image.findall(".//{*}TiffData/{*}UUID")
            mine = [link for link in links if link.text == own] or [
                link for link in links if link.get("FileName") == file.name
            ]
            if links and not mine:
                root.remove(image)
                continue
            own = mine[0].text if mine else own
            names |= {link.get("FileName", "") for link in links if link.text != own}
        if (pixels := root.find("{*}Image/{*}Pixels")) is None:
            return None
        root.set("UUID", own or "")
        sizes = {axis: int(pixels.get(f"Size{axis}", 1)) for axis in "CZT"}
        return cls(ElementTree.tostring(root, "unicode"), tuple(sorted(names)), sizes, len(root.findall("{*}Image")))

    @contextmanager
    def opened(self, file: File) -> Iterator[TiffFile]:
        """tifffile finds the other files only on a disk, and would fill a missing one with zeros."""
        files = {name: _other(file, name) for name in self.names}
        if isinstance(file, Path) and not file.is_symlink():
            with TiffFile(file, omexml=self.xml, is_mmstack=False) as tiff:
                yield tiff
            return
        with tempfile.TemporaryDirectory(prefix="dualtrain-") as folder:
            for name, each in files.items():
                Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
                Path(folder, name).write_bytes(each.read_bytes())
            with TiffFile(Path(folder, file.name), omexml=self.xml, is_mmstack=False) as tiff:
                yield tiff


def _other(file: File, name: str) -> File:
    if name == file.name:
        return file
    if not has_folder(file):
        raise OutOfReach("it is part of an OME-TIFF in several files, which are read only from a folder, zip or tar")
    path = PurePosixPath(name)
    if not name or path.is_absolute() or ".." in path.parts or (found := beside(file, name)) is None:
        raise UnreadableImage(f"it is part of an OME-TIFF whose file {name} does not lie beside it")
    return found


def _metadata_in(file: File) -> str | bytes:
    """A companion file is XML, and a master file is a TIFF."""
    data = file.read_bytes()
    if not data.startswith((b"II", b"MM")):
        return data
    with TiffFile(io.BytesIO(data)) as tiff:
        return tiff.ome_metadata or ""

"""The samples of a tar: a WebDataset, tidy or not, or class folders."""

import posixpath
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, BinaryIO

from dualtrain.data.containers.found import Found, Malformed, Scan, StoredImage
from dualtrain.data.containers.members import tar_members
from dualtrain.data.containers.sidecars import ENDINGS, named_sidecar_columns, sidecar_columns
from dualtrain.data.folder_names import folder_columns
from dualtrain.images.files import count_extensions
from dualtrain.images.formats import EXTENSIONS, USUAL_EXTENSIONS
from dualtrain.recipe.schema import Source

_OF_THE_WHOLE = {"readme", "license", "meta", "metadata", "info", "manifest", "index", "classes", "labels", "stats"}


@dataclass(frozen=True)
class _File:
    name: str
    content: StoredImage | bytes | None
    """An image, a sidecar, or something else."""


_Group = tuple[str, dict[str, _File]]
"""A key, and its files by their suffixes."""


def scan_tar(file: BinaryIO, source: Source) -> Scan:
    feature = source.image_feature and source.image_feature.lower().removeprefix(".")
    files = list(_files(file, feature))
    groups = _grouped(files)
    if not feature and _names_hold_dots(groups):
        groups = _grouped(files, _at_last_dot)
    scan = Scan()
    for key, parts in _reunited(groups, feature, scan):
        try:
            scan.samples.append(_sample(key, parts, feature, source.id_feature, scan))
        except Malformed as fault:
            scan.faults.append(str(fault))
    _read_folders(scan)
    return scan


def _files(file: BinaryIO, feature: str | None) -> Iterator[_File]:
    endings = (*EXTENSIONS, f".{feature}") if feature else EXTENSIONS
    for member in tar_members(file):
        name, content = member.name.lower(), None
        if name.endswith(endings):
            yield _File(member.name, StoredImage.of(member.offset, member.read(file)))
        else:
            content = member.read(file) if name.rpartition(".")[2] in ENDINGS else None
            yield _File(member.name, content)


def _grouped(files: list[_File], keys: Callable[[str], tuple[str, str]] | None = None) -> list[_Group]:
    """Neighbours that share a key, as webdataset finds them."""
    from webdataset.tariterators import base_plus_ext, group_by_keys  # It imports torch.

    def entries() -> Iterator[dict[str, Any]]:
        seen: set[str] = set()
        for each in files:
            if each.name.lower() in seen:  # A name that comes again begins another sample.
                seen.clear()
                yield {}
            seen.add(each.name.lower())
            dotted = each.name if "." in posixpath.basename(each.name) else f"{each.name}."
            yield {"fname": dotted, "data": each, "__url__": ""}

    return [
        (sample["__key__"], {suffix: part for suffix, part in sample.items() if isinstance(part, _File)})
        for sample in group_by_keys(entries(), keys or base_plus_ext)
    ]


def _at_last_dot(name: str) -> tuple[str, str]:
    stem, _, suffix = name.rpartition(".")
    return stem, suffix


def _images(parts: dict[str, _File], feature: str | None) -> list[str]:
    images = [suffix for suffix, part in parts.items() if isinstance(part.content, StoredImage)]
    if feature:
        return [suffix for suffix in images if suffix == feature]
    return [suffix for suffix in images if f".{suffix}".endswith(USUAL_EXTENSIONS)] or images


def _names_hold_dots(groups: list[_Group]) -> bool:
    """Whether scan.1.jpg and scan.2.jpg are two samples, unlike a.left.jpg and a.right.jpg beside one a.json."""
    several = [(key, images) for key, parts in groups if len(images := _images(parts, None)) > 1]
    if not several or any("." not in suffix for _, images in several for suffix in images):
        return False
    sidecars = {
        _at_last_dot(f"{key}.{suffix}")[0]
        for key, parts in groups
        for suffix, part in parts.items()
        if isinstance(part.content, bytes)
    }
    if any(_at_last_dot(f"{key}.{suffix}")[0] in sidecars for key, images in several for suffix in images):
        return not any(key in sidecars for key, _ in several)
    patterns = {frozenset(images) for _, images in several}
    alike = len(patterns) == 1 and not any(suffix[0].isdigit() for suffix in patterns.pop())
    return not any(key in sidecars for key, _ in several) and not (alike and len(several) > 1)


def _reunited(groups: list[_Group], feature: str | None, scan: Scan) -> list[_Group]:
    """Files that lie apart from their image join it: by their key, or by its last part if that is one image's."""
    whole = [group for group in groups if _images(group[1], feature)]
    by_key, by_name = defaultdict(list), defaultdict(list)
    for key, parts in whole:
        by_key[key].append(parts)
        by_name[posixpath.basename(key)].append(parts)
    lone = []
    for key, parts in (group for group in groups if not _images(group[1], feature)):
        alike = by_name[posixpath.basename(key)]
        homes = by_key[key] or (alike if len(alike) == 1 else [])
        if free := [home for home in homes if not home.keys() & parts.keys()]:
            free[0].update(parts)
        else:
            lone.append((key, parts))
    usual = {suffix for _, parts in whole for suffix in parts}
    for key, parts in lone:
        if not whole or (usual & parts.keys() and posixpath.basename(key).casefold() not in _OF_THE_WHOLE):
            scan.faults.append(_miscounted(key, parts, "no"))
        else:
            scan.skipped += count_extensions(part.name for part in parts.values())
    return whole


def _miscounted(key: str, parts: dict[str, _File], count: int | str) -> str:
    return (
        f"has {count} images in sample {key}, whose files end in {', '.join(parts)}. If each sample has several, or "
        "another ending, name it in image_feature, as in data.path=[{path: ..., image_feature: jpg}]."
    )


def _sample(key: str, parts: dict[str, _File], feature: str | None, id_feature: str | None, scan: Scan) -> Found:
    if len(images := _images(parts, feature)) > 1:
        raise Malformed(_miscounted(key, parts, len(images)))
    sidecars = {suffix: part.content for suffix, part in parts.items() if isinstance(part.content, bytes)}
    try:
        cells = named_sidecar_columns(sidecars) | sidecar_columns(sidecars)
        "".join([key, *cells, *cells.values()]).encode()
    except (ValueError, RecursionError) as error:
        raise Malformed(
            f"has a name or a label in sample {key!a} that is not UTF-8 text or JSON ({error}). Mend it."
        ) from error
    image = parts[images[0]]
    if id_feature is not None and id_feature not in cells:
        raise Malformed(f"has no {id_feature} in sample {key}. Set id_feature to one of {', '.join(cells)}.")
    scan.skipped += count_extensions(
        parts[suffix].name for suffix in parts.keys() - sidecars.keys() - set(images) if not feature
    )
    assert isinstance(image.content, StoredImage)
    return Found(cells[id_feature] if id_feature else key, image.content, cells, bare=not sidecars)


def _read_folders(scan: Scan) -> None:
    """They give what the sidecars leave unsaid."""
    counts = Counter(name.casefold() for sample in scan.samples for name in sample.columns)
    described = any(2 * count > len(scan.samples) for count in counts.values())
    ids, notes = [sample.id for sample in scan.samples], [] if described else scan.notes
    for name, cells in folder_columns(ids, notes, archived=True).items():
        if name not in counts and (name == "split" or not described):
            for sample, cell in zip(scan.samples, cells, strict=True):
                sample.columns[name] = cell

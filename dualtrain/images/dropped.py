"""What `pack` may leave out of a file, and the option that keeps it."""

from collections.abc import Iterator
from typing import Literal

from dualtrain.errors import quoted

Dropped = Literal["channels", "alpha", "colour", "levels", "frames", "pages", "range", "tiles", "damage", "scale"]
_NOTES: dict[Dropped, str] = {
    "channels": "lose channels. --channels all keeps them",
    "alpha": "have transparency, and are laid over white. --channels all keeps it as a channel",
    "colour": "have colours of more than 8 bits, and lose levels. --channels all keeps them",
    "levels": "lose levels, since they are stored in 8 bits. Without --bits 8 and --format jpeg they keep them",
    "frames": "have several frames or pages, and only the first is kept. --frames keeps them all",
    "pages": "have pages of other sizes, which are left out. Save those as files of their own",
    "range": "have values that are outside --range or not finite, and those are stored as its ends",
    "tiles": "have more tiles of tissue than --max-tiles, and keep an even choice of them. A larger --mpp gives fewer",
    "damage": "have damaged tiles, which are left out",
    "scale": "are coarser than --mpp, and are enlarged",
}


def dropped_notes(ids: dict[Dropped, list[str]]) -> Iterator[str]:
    return (f"{len(names):,} file(s), such as {quoted(names[:2])}, {_NOTES[kind]}." for kind, names in ids.items())

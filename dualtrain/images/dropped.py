"""What `pack` may leave out of a file, and the option that keeps it."""

from collections.abc import Iterator
from typing import Literal

from dualtrain.errors import quoted
from dualtrain.images.shapes import UnreadableImage

Dropped = Literal[
    "channels",
    "alpha",
    "colour",
    "depth",
    "levels",
    "frames",
    "animation",
    "pages",
    "range",
    "tiles",
    "damage",
    "scale",
]
_NOTES: dict[Dropped, str] = {
    "channels": "lose channels. --channels all keeps them",
    "alpha": "have transparency, and are laid over white. --channels all keeps it as a channel",
    "colour": "have colours of more than 8 bits, and lose levels. --channels all keeps them",
    "depth": "are photographs of more than 8 bits, and are stored in 8 as the others are. --channels all keeps them",
    "levels": "lose levels, since they are stored in 8 bits. Without --bits 8 and --format jpeg they keep them",
    "frames": "have several frames or pages, and only the first is kept. --frames keeps them all",
    "animation": "are animated, and only the first frame is kept. --frames keeps them all",
    "pages": "have pages of other sizes, which are left out. Save those as files of their own",
    "range": "have values that are outside --range, and those are stored as its ends",
    "tiles": "have more tiles of tissue than --max-tiles, and keep an even choice of them. A larger --mpp gives fewer",
    "damage": "have damaged tiles, which are left out",
    "scale": "are coarser than --mpp, and are enlarged",
}
_REFUSALS: dict[Dropped, str] = {
    "channels": "it has more channels than a grey or RGB picture",
    "colour": "its colours have more than 8 bits",
    "frames": "it has several frames",
    "pages": "it holds several images of different sizes",
}


def check_dropped(dropped: set[Dropped], refused: tuple[Dropped, ...]) -> None:
    """Raise UnreadableImage if a file would lose pixels that its packing does not let go."""
    for kind in refused:
        if kind in dropped:
            raise UnreadableImage(
                f"{_REFUSALS[kind]}, unlike the images that this packing was chosen for, and would lose pixels"
            )


def dropped_notes(ids: dict[Dropped, list[str]]) -> Iterator[str]:
    return (f"{len(names):,} file(s), such as {quoted(names[:2])}, {_NOTES[kind]}." for kind, names in ids.items())

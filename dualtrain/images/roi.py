"""What `pack` is asked to cut out. It is stored with the shards and the run, so that `predict` can repeat it."""

from dataclasses import dataclass
from typing import Literal

from dualtrain.errors import UserError

MAX_PATCH_SIZE, MAX_PATCHES = 512, 256


@dataclass(frozen=True)
class Roi:
    """The region of interest that `pack` cuts out. Name at most one of `foreground`, `boxes`, `masks` and `run`."""

    foreground: bool = False
    """The shapes that stand out from the image's border."""
    boxes: tuple[str, ...] | None = None
    """Four columns of the table, in pixels of the upright image."""
    box_format: Literal["xyxy", "xywh"] = "xyxy"
    masks: str | None = None
    """A folder of masks, named as the images are."""
    run: str | None = None
    """A finished run, whose activation map marks the region."""
    run_sha256: str | None = None
    """Of that run's weights. `pack` fills it in."""
    margin: float = 0.02
    """Added on each side, as a share of the region's longer side."""
    patches: int | None = None
    """Store this many tiles at the original resolution, in place of one crop."""
    patch_size: int = MAX_PATCH_SIZE
    mirror: Literal["left", "right"] | None = None
    """Mirror images so that the foreground lies on this side."""
    pieces: Literal["all", "comparable", "largest"] | None = None
    """Of the foreground. By default, patches come from all, and a crop holds those comparable to the largest."""

    def __post_init__(self) -> None:
        for name in ("masks", "run"):
            if getattr(self, name) is not None:
                object.__setattr__(self, name, str(getattr(self, name)))
        if self.boxes is not None:
            names = self.boxes.split(",") if isinstance(self.boxes, str) else self.boxes
            object.__setattr__(self, "boxes", tuple(name.strip() for name in names))
        if self.pieces is None:
            usual = "all" if self.patches else "comparable"
            object.__setattr__(self, "pieces", usual if self.foreground else "largest")
        for valid, fault in (
            (
                self.pieces in ("all", "comparable", "largest"),
                f"--roi-pieces {self.pieces} is not all, comparable or largest",
            ),
            (self.pieces == "largest" or self.foreground, "--roi-pieces needs --roi-foreground"),
            (len(self._named) <= 1, f"{' and '.join(self._named)} each choose the region: give one"),
            (self.boxes is None or len(self.boxes) == 4, "--roi-boxes takes four columns, as in x0,y0,x1,y1"),
            (self.box_format in ("xyxy", "xywh"), f"--box-format {self.box_format} is not xyxy or xywh"),
            (0 <= self.margin <= 1, f"--roi-margin {self.margin} is not a share from 0 to 1"),
            (self.patches is None or 1 <= self.patches <= MAX_PATCHES, f"--patches takes 1 to {MAX_PATCHES}"),
            (self.patches is None or self.finds, "--patches needs one of the --roi options to rank the tiles"),
            (8 <= self.patch_size <= MAX_PATCH_SIZE, f"--patch-size takes 8 to {MAX_PATCH_SIZE} pixels"),
            (self.patches or self.patch_size == MAX_PATCH_SIZE, "--patch-size needs --patches; a crop takes --size"),
            (self.mirror in (None, "left", "right"), f"--mirror {self.mirror} is not left or right"),
            (self.finds or self.mirror, "A region needs one of --roi-foreground, --roi-boxes, --roi-masks, --roi-run"),
        ):
            if not valid:
                raise UserError(f"{fault}.")

    @property
    def finds(self) -> bool:
        return bool(self._named)

    @property
    def _named(self) -> list[str]:
        return [f"--roi-{name}" for name in ("foreground", "boxes", "masks", "run") if getattr(self, name)]

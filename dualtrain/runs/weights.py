"""model.safetensors: timm's tensors, with a checksum, the run's id and its lineage in the metadata."""

from pathlib import Path

from torch import Tensor

from dualtrain.runs.checkpoints import checksum, read_tensors, save_tensors
from dualtrain.runs.folder import RunFolder
from dualtrain.runs.lineage_file import short_lineage

VERSION = 3


def save_weights(folder: RunFolder, tensors: dict[str, Tensor], step: int) -> None:
    marks = {"dualtrain": VERSION, "run": folder.run_id(), "step": step, "checksum": checksum(tensors)}
    save_tensors(
        folder.weights_file,
        tensors,
        {"format": "pt"} | {name: str(value) for name, value in marks.items()} | short_lineage(folder),
        folder.path,
    )


def read_final_weights(folder: RunFolder) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Read model.safetensors and its metadata. Raises ValueError if the file is damaged, or another run's."""
    tensors, metadata = read_weights_file(folder.weights_file)
    if not folder.owns(metadata):
        raise ValueError("another run or program wrote it")
    sums = (folder.finished_summary() or {}).get("replica_checksums")
    # The summary vouches for the file too, unless that holds an average or LoRA's merged updates.
    if sums and not (folder.recipe().train.ema or folder.recipe().model.lora) and checksum(tensors) != sums[0]:
        raise ValueError("its checksum does not match summary.json's")
    return tensors, metadata


def read_weights_file(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Any safetensors file. One of ours is checked."""
    tensors, metadata = read_tensors(path)
    if "dualtrain" in metadata and metadata.get("checksum") != str(checksum(tensors)):
        raise ValueError("its checksum does not match")
    return tensors, metadata

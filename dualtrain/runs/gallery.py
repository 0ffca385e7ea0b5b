"""A retrieval run's gallery file: the training samples' features, so that `predict` needs no training data."""

import torch

from dualtrain.errors import UserError
from dualtrain.runs.checkpoints import checksum, read_tensors, save_tensors
from dualtrain.runs.folder import RunFolder
from dualtrain.tasks.base import Gallery

FORMAT, VERSION = "dualtrain-gallery", 2


def save_gallery(folder: RunFolder, gallery: Gallery) -> None:
    tensors = {name: torch.from_numpy(values).contiguous() for name, values in gallery._asdict().items()}
    metadata = {"format": FORMAT, "version": VERSION, "run": folder.run_id(), "checksum": checksum(tensors)}
    save_tensors(folder.gallery_file, tensors, {name: str(value) for name, value in metadata.items()}, folder.path)


def read_gallery(folder: RunFolder) -> Gallery:
    path = folder.gallery_file
    try:
        tensors, metadata = read_tensors(path)
        if int(metadata["version"]) > VERSION:
            raise UserError(f"{path} was written by a newer dualtrain: upgrade to open it.")
        if not folder.owns(metadata) or metadata.get("checksum") not in (None, str(checksum(tensors))):
            raise ValueError("it is damaged, or another run's")
        return Gallery(tensors["features"].numpy(), tensors["identities"].numpy())
    except (ValueError, KeyError) as error:
        raise UserError(
            f"Can't read {path} ({error}). Run train again, which rebuilds it, or give --gallery."
        ) from None

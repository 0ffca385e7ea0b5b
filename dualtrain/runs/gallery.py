"""A retrieval run's gallery file: the training samples' features, so that `predict` needs no training data."""

from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from dualtrain.errors import UserError
from dualtrain.evaluation.retrieval import Gallery
from dualtrain.runs.checkpoints import save_tensors

FORMAT, VERSION = "dualtrain-gallery", 1


def save_gallery(path: Path, gallery: Gallery) -> None:
    tensors = {name: torch.from_numpy(values).contiguous() for name, values in vars(gallery).items()}
    save_tensors(path, tensors, {"format": FORMAT, "version": str(VERSION)})


def read_gallery(path: Path) -> Gallery:
    try:
        with safe_open(path, "np") as file:
            if int(file.metadata()["version"]) > VERSION:
                raise UserError(f"{path} was written by a newer dualtrain: upgrade to open it.")
            return Gallery(file.get_tensor("features"), file.get_tensor("identities"))
    except (SafetensorError, OSError, KeyError, TypeError) as error:
        raise UserError(f"Can't read {path} ({error}). Restore it, or give --gallery.") from None

"""One run of fastai's `fine_tune`, with the backbone and the batch size that dualtrain chose."""

from pathlib import Path
from typing import Any

from fastai.vision.all import (
    CategoryBlock,
    DataBlock,
    GrandparentSplitter,
    ImageBlock,
    Resize,
    get_image_files,
    parent_label,
    set_seed,
    vision_learner,
)

from benchmarks.defaults.with_dualtrain import forward_flops


def run(data: Path, seed: int, like: dict[str, Any], budget: float) -> dict[str, Any]:
    """`like` is dualtrain's recipe, whose input size is also taken. As many epochs are trained as fit in `budget`."""
    model, size, batch_size = like["model"]["name"], tuple(like["train"]["image_size"]), like["train"]["batch_size"]
    set_seed(seed)
    loaders = DataBlock(
        blocks=(ImageBlock, CategoryBlock),
        get_items=get_image_files,
        get_y=parent_label,
        splitter=GrandparentSplitter("train", "test"),
        item_tfms=Resize(size, "squish"),
    ).dataloaders(data, bs=batch_size, num_workers=0)
    # The frozen epoch still passes gradients down to the norms, so it costs two forward passes and the others three.
    forward = forward_flops(model, *size) * len(loaders.train) * batch_size
    epochs = max(1, int((budget / forward - 2) // 3))
    test, loaders.loaders[1] = loaders.valid, loaders.valid.new(loaders.valid_ds.new_empty())
    learner = vision_learner(loaders, model)
    with learner.no_bar(), learner.no_logging():
        learner.fine_tune(epochs)
        scores, truth = learner.get_preds(dl=test)
    return {"error": (scores.argmax(1) != truth).double().mean().item(), "flops": (2 + 3 * epochs) * forward}

"""Lightning's entry: `with_lightning HEAT`, with the notebook's model, optimizer and loaders."""

import sys
from typing import Any

import pytorch_lightning as lightning
import torch
from torch import Tensor

from benchmarks.race import plain
from benchmarks.race.heat import Heat


class Classifier(lightning.LightningModule):
    def __init__(self, heat: Heat) -> None:
        super().__init__()
        self.heat, self.model = heat, plain.build_model(heat)
        self.pairs: list[tuple[Tensor, Tensor]] = []

    def forward(self, images: Tensor) -> Tensor:
        return self.model(images.contiguous(memory_format=torch.channels_last))

    def training_step(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        return plain.loss_of(self(batch[0]), batch[1])

    def validation_step(self, batch: tuple[Tensor, Tensor]) -> None:
        self.pairs.append((self(batch[0]).argmax(1), batch[1]))

    def on_validation_epoch_end(self) -> None:
        plain.write_results(self.heat, self.model, *map(torch.cat, zip(*self.pairs, strict=True)))
        self.pairs.clear()

    def configure_optimizers(self) -> dict[str, Any]:
        optimizer, schedule = plain.build_optimizer(self.heat, self.model)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


def main(heat: Heat) -> None:
    trainer = lightning.Trainer(
        accelerator=heat.device,
        devices=1,
        precision={"bf16": "bf16-mixed", "fp16": "16-mixed", "fp32": "32-true"}[heat.precision],
        max_epochs=heat.workload.epochs,
        accumulate_grad_batches=heat.workload.passes,
        limit_val_batches=None if heat.workload.is_job else 0,
        barebones=True,
    )
    validation = plain.build_loader(heat, "val") if heat.workload.is_job else None
    trainer.fit(Classifier(heat), plain.build_loader(heat, "train"), validation)


if __name__ == "__main__":
    main(Heat.from_json(sys.argv[1]))

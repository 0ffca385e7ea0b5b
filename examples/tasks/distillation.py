"""Distillation: a small classifier learns a finished run's probabilities beside the labels (Hinton et al., 2015).

It derives from dualtrain's own task, and so keeps that one's labels, metrics, heat maps and export. See
distillation.yaml for how to train it.
"""

from torch import Tensor, nn

import dualtrain


@dualtrain.register("task", "distillation")
class Distillation(dualtrain.Multiclass):
    class Options(dualtrain.Options):
        teacher: dualtrain.Teacher
        temperature: float = 2  # Above 1, the student also learns which wrong classes the teacher finds likely.
        teacher_share: float = 0.9  # Of the loss. The rest is the labels'.

    def frozen(self, pretrained: bool) -> nn.Module:
        return self.options.teacher.module(pretrained, self.names)

    def prepare(self, batch: dualtrain.MicroBatch) -> tuple[Tensor, dict[str, Tensor]]:
        """The teacher sees each image just as the student does, with its augmentation."""
        return batch.images, {"teacher": batch.frozen(batch.pixels)}

    def loss(self, outputs: Tensor, targets: dict[str, Tensor]) -> Tensor:
        temperature, share = self.options.temperature, self.options.teacher_share
        taught = (targets["teacher"].clamp(min=1e-30).log() / temperature).log_softmax(1)
        divergence = (taught.exp() * (taught - (outputs / temperature).log_softmax(1))).sum(1)
        return share * temperature**2 * divergence + (1 - share) * super().loss(outputs, targets)

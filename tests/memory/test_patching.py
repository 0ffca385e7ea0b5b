import pytest
import torch
from torch import nn

import dualtrain
from dualtrain.memory.apply.policy import BLOCK, CheckpointPolicy
from tests.memory.test_batch_chunking import images, saving
from tests.support.own_models import Applying, after_passes, assert_same

RUNS = CheckpointPolicy(runs=((("body.0", "body.1", "last"), BLOCK), (("body.0", "body.1"), "parts-2")))


class Loose(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(Applying(nn.Dropout(0.2)), Applying(nn.Identity()))
        self.last, self.peeks = Applying(nn.Identity()), False

    def forward(self, x):
        x = self.body(x)
        return self.last(x) + x.mean() / x.shape[1] if self.peeks else self.last(x)


def hooked(model, x):
    seen = []
    hook = model.body.register_forward_hook(lambda *call: seen.append(call[2]))
    output = model(x)
    hook.remove()
    return output, seen


def peeking(model, x):
    model.peeks = True
    return model(x)


@pytest.mark.parametrize(
    "run", [None, hooked, lambda model, x: model.body(x), lambda model, x: model.last(model.body[0](x))]
)
def test_a_run_gives_the_plain_results_however_its_modules_are_called(run):
    model = Loose().double()
    assert_same(after_passes(saving(model, RUNS), images(), run=run), after_passes(model, images(), run=run))


def test_a_model_that_reads_a_result_after_its_run_has_ended_gets_it_unless_it_is_training():
    model = Loose().double().eval()
    assert_same(after_passes(saving(model, RUNS), images(), run=peeking), after_passes(model, images(), run=peeking))
    with pytest.raises(dualtrain.UserError, match="in a second place"):
        after_passes(saving(model.train(), RUNS), images(), run=peeking)


def test_a_run_that_the_model_leaves_early_hands_a_real_tensor_to_a_block_in_batch_chunks():
    model, policy = Loose().double(), CheckpointPolicy({"body.1": "parts-2"}, runs=((("body.0", "last"), BLOCK),))
    assert_same(after_passes(saving(model, policy), images()), after_passes(model, images()))


def test_a_run_keeps_nothing_but_its_input():
    model, kept = saving(Loose().double(), RUNS), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor.numel()), lambda _: None):
        model(*images())
    assert sum(kept) == images()[0].numel()

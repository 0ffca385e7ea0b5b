"""Whatever a model's or a loop's habits, it gets the plain gradients and buffers, or an error."""

import copy
import logging
import random

import pytest
import torch
from torch import nn

import dualtrain
from dualtrain.memory.apply.policy import BLOCK, NORMS, CheckpointPolicy, apply_policy
from dualtrain.memory.own_model import EagerRecomputer
from tests.support.habits import BLOCK_HABITS, EXACT_LOOPS, PARENT_HABITS, REFUSABLE_LOOPS, Net, after_loop
from tests.support.own_models import Applying, after_passes, assert_same

IMAGES = torch.randn(6, 3, 8, 8, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
READERS = ["reads an attribute", "reads a nested setting", "reads a buffer", "drops values"]


def net_and_copy(habits, policy, parent="only calls"):
    torch.manual_seed(0)
    plain = Net(habits, parent).double()
    apply_policy(saving := copy.deepcopy(plain), policy, EagerRecomputer(), checked=True)
    return plain, saving


def each_block(habits, strategy):
    return CheckpointPolicy({f"blocks.{index}": strategy for index in range(len(habits))})


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(16))
def test_a_drawn_model_under_a_drawn_loop_is_exact_or_refused(seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    plain = Net(draw.choices(list(BLOCK_HABITS), k=2), draw.choice(list(PARENT_HABITS))).double()
    dualtrain.fit_memory(fitted := copy.deepcopy(plain), (IMAGES.repeat(1, 1, 4, 4),), "min")
    for loop in draw.sample([*EXACT_LOOPS, *REFUSABLE_LOOPS], 3):
        expected = after_loop(copy.deepcopy(plain), loop, IMAGES)
        try:
            found = after_loop(copy.deepcopy(fitted), loop, IMAGES)
        except dualtrain.UserError:
            assert loop in REFUSABLE_LOOPS
        else:
            assert_same(found, expected, 1e-7)


@pytest.mark.parametrize("strategy", [BLOCK, NORMS, "parts-3"])
@pytest.mark.parametrize("loop", EXACT_LOOPS)
def test_a_recomputation_sees_what_its_forward_pass_saw(loop, strategy):
    plain, saving = net_and_copy(READERS, each_block(READERS, strategy))
    assert_same(after_loop(saving, loop, IMAGES), after_loop(plain, loop, IMAGES), 1e-7)


@pytest.mark.parametrize("habit", BLOCK_HABITS)
def test_a_block_is_chunked_only_where_that_is_exact(habit):
    loops = {"flag": "sets a flag", "eval": "turns to eval mode", "small batch": "has a short last batch"}
    loop = next((loop for word, loop in loops.items() if word in habit), "is plain")
    plain, saving = net_and_copy([habit], each_block([habit], "parts-2"))
    assert_same(after_loop(saving, loop, IMAGES), after_loop(plain, loop, IMAGES), 1e-7)


@pytest.mark.parametrize("parent", ["sets attributes for one call", "sets the mode for one call"])
def test_each_block_of_a_run_has_the_attributes_of_its_own_call(parent):
    plain, saving = net_and_copy(READERS[:2], CheckpointPolicy(runs=((("blocks.0", "blocks.1"), BLOCK),)), parent)
    assert_same(after_loop(saving, "is plain", IMAGES), after_loop(plain, "is plain", IMAGES))


@pytest.mark.parametrize("strategy", [BLOCK, "parts-2"])
@pytest.mark.parametrize(
    ("loop", "words"),
    [
        ("moves a weight", "wide.bias of Block was changed in place"),
        ("moves a weight unseen", "Recomputing Block gives other values"),
        ("sets a global", "Recomputing Block gives other values"),
    ],
)
def test_what_cannot_be_restored_is_refused(loop, words, strategy):
    with pytest.raises(dualtrain.UserError, match=words):
        after_loop(net_and_copy(["reads a global"], each_block([0], strategy))[1], loop, IMAGES)


def test_a_chunked_block_that_starts_to_mix_for_a_hidden_reason_is_refused():
    saving = net_and_copy(["mixes behind a global flag"], each_block([0], "parts-2"))[1]
    with pytest.raises(dualtrain.UserError, match="now mixes the samples"):
        after_loop(saving, "sets a global flag", IMAGES)


def test_dropout_on_a_grid_of_tokens_is_chunked_with_the_plain_masks():
    plain, saving = net_and_copy(["drops on a grid of tokens"], each_block([0], "parts-1"))
    assert_same(after_loop(saving, "is plain", IMAGES), after_loop(plain, "is plain", IMAGES))
    assert saving.blocks[0](IMAGES).grad_fn.name() == "_InChunksBackward"


def test_an_input_that_a_chunked_block_ignores_gets_no_gradient():
    class Second(Applying):
        def forward(self, _, x):
            return super().forward(x)

    apply_policy(block := Second(nn.Identity()).double(), CheckpointPolicy({"": "parts-2"}), EagerRecomputer())
    ignored, used = (IMAGES.clone().requires_grad_() for _ in range(2))
    block(ignored, used).sum().backward()
    assert ignored.grad is None and used.grad is not None


def test_a_hook_that_collects_tensors_gets_each_once_and_none_from_planning():
    model, seen = nn.Sequential(*(Applying(nn.Identity()) for _ in range(3))).double(), []
    model[1].norm.register_forward_hook(lambda *call: seen.append(call[2].shape))
    dualtrain.fit_memory(model, (IMAGES,), "min")
    after_passes(model, (IMAGES,), passes=1)
    assert seen == [(6, 32, 8, 8)]


@pytest.mark.parametrize("habit", ["squeezes", "reads a value"])
def test_planning_logs_no_tracebacks(habit, caplog, monkeypatch):
    monkeypatch.setitem(BLOCK_HABITS, "reads a value", lambda _, x: x if x.sum() > 0 else -x)
    logger = logging.getLogger("torch._subclasses.fake_tensor")
    monkeypatch.setattr(logger, "handlers", [caplog.handler])
    dualtrain.fit_memory(Net([habit]).double(), (IMAGES,), "min")
    assert caplog.records == []

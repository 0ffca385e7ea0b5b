"""What is compiled, and how often. torch's own operators run the graphs here; test_compiled_run.py has Inductor."""

import contextvars

import pytest
import torch
from functorch.compile import min_cut_rematerialization_partition, nop
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.utils import counters

import dualtrain
from dualtrain.backends.eager.backend import EagerBackend
from dualtrain.backends.eager.compiling import Inductor
from dualtrain.backends.targets import cpu_traits
from dualtrain.memory.apply.policy import BLOCK, NORMS
from tests.support.families import assert_same_pass, family_phase_model, one_pass
from tests.support.results import largest_difference, read_weights
from tests.support.tasks import TASKS
from tests.support.tiny import tiny_recipe

BACKEND = EagerBackend(torch.device("cpu"), cpu_traits("fp32"), "cpu", bool)


@pytest.fixture
def graphs(monkeypatch):
    built = []
    torch.compiler.reset()
    counters.clear()
    monkeypatch.setattr(Inductor, "build", lambda _, graph, inputs, options: built.append(graph) or graph.forward)
    yield built
    torch.compiler.reset()


@pytest.mark.slow
@pytest.mark.parametrize("family", ["efficientnet", "resnet", "convnext", "vit"])
def test_compiled_blocks_give_the_same_pass_and_recomputing_them_compiles_nothing(graphs, family):
    phase_model = family_phase_model(family, "train.freeze=3")
    plain = one_pass(phase_model, BACKEND, None)
    assert_same_pass(one_pass(phase_model, BACKEND, None, compiled=True), plain)
    first = len(graphs)
    for strategy in (BLOCK, "nested"):
        assert_same_pass(one_pass(phase_model, BACKEND, strategy, compiled=True), plain)
    assert len(graphs) == first > 3
    assert not counters["graph_break"]


@pytest.mark.slow
def test_more_blocks_of_one_kind_compile_nothing_more_whatever_their_stochastic_depth(graphs):
    one_pass(family_phase_model("resnet", "model.args.layers=[3,1,1,1]"), BACKEND, None, compiled=True)
    first = len(graphs)
    one_pass(family_phase_model("resnet", "model.args.layers=[6,1,1,1]"), BACKEND, None, compiled=True)
    assert len(graphs) == first == 8  # The input, the stem's two parts, two kinds of block in layer1, and three more.


@pytest.mark.slow
def test_recomputing_norms_draws_no_mask_anew(graphs, monkeypatch):
    partitioning = aot_autograd(fw_compiler=nop, partition_fn=min_cut_rematerialization_partition)
    monkeypatch.setattr(Inductor, "build", lambda _, graph, inputs, options: partitioning(graph, inputs))
    phase_model = family_phase_model("vit")
    assert_same_pass(one_pass(phase_model, BACKEND, NORMS, compiled=True), one_pass(phase_model, BACKEND, None))


@pytest.mark.parametrize("name", ["soft", "inputs", "multilabel"])
def test_every_augmentation_compiles_into_one_graph_with_the_resampling(graphs, table_shards, tmp_path, name):
    keys = TASKS[name] | {"train.image_size": 12, "train.epochs": 1}
    plain, compiled = (
        dualtrain.train(tiny_recipe(table_shards, tmp_path / str(on), keys | {"hardware.compile": on})).dir
        for on in (False, True)
    )
    assert largest_difference(read_weights(plain), read_weights(compiled)) < 1e-4
    assert sum("pixels" in graph.code for graph in graphs) == 1 and not counters["graph_break"]


def test_calling_a_compiled_block_leaves_nothing_behind(graphs):
    block, x = BACKEND.compile(torch.nn.Linear(2, 2).forward), torch.ones(2)
    block(x)
    before = len(contextvars.copy_context())
    for _ in range(20):
        block(x)
    assert len(contextvars.copy_context()) == before


def test_a_card_too_old_to_compile_is_refused_and_int8_is_told(recipe, capsys):
    with pytest.raises(dualtrain.UserError, match="p100 is below compute capability 7: set it to auto"):
        dualtrain.plan(recipe, {"hardware.compile": True}, target="p100")
    dualtrain.train(recipe, {"hardware.compile": True, "train.int8_activations": True, "run.stop_at_step": 1})
    assert "hardware.compile has no effect here, since train.int8_activations" in capsys.readouterr().err

import copy
import io
import random
import re
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
import torchvision
from torch import nn
from torch.utils.checkpoint import checkpoint

import dualtrain
from tests.support.own_models import Applying, UNet, after_passes, assert_same
from tests.support.peak import allocated_peak


def images(count=4, side=32):
    return (torch.randn(count, 3, side, side, dtype=torch.float64),)


def fitted(model, inputs, memory="min"):
    model = copy.deepcopy(model)
    return model, dualtrain.fit_memory(model, inputs, memory)


def real_bytes(model, inputs):
    def one_pass():
        own, given = copy.deepcopy(model), [x.clone() for x in inputs]
        output = own(*given)
        output.backward(torch.ones_like(output))

    return allocated_peak(one_pass)


@pytest.mark.slow
@pytest.mark.parametrize("share", [1, 0.7, 0.4, "min"])
def test_a_unet_keeps_its_budget_its_results_and_its_names(share):
    model, inputs = UNet().double(), images(6)
    plain = real_bytes(model, inputs)
    small, plan = fitted(model, inputs, share if share == "min" else int(1.01 * share * plain))
    assert plan.plain_bytes == pytest.approx(plain, rel=0.05)
    assert plan.tensor_bytes == pytest.approx(real_bytes(small, inputs), rel=0.05)
    assert plan.tensor_bytes <= 1.01 * plain * (0.35 if share == "min" else share)
    assert ("Nothing is recomputed" in str(plan)) == (share == 1)
    for other in (inputs, images(3, 16)):
        assert_same(after_passes(small, other), after_passes(model, other))


def test_planning_and_undoing_leave_no_trace():
    model, inputs = UNet().double().eval(), images()
    model.head.weight.grad = torch.ones_like(model.head.weight)
    parameters, state, generator = list(model.parameters()), copy.deepcopy(model.state_dict()), torch.get_rng_state()
    dualtrain.fit_memory(model, inputs, "min")
    dualtrain.fit_memory(model, inputs, "min").undo()
    assert not any("forward" in vars(module) or module.training for module in model.modules())
    assert list(map(id, model.parameters())) == list(map(id, parameters)) and model.head.weight.grad.eq(1).all()
    assert torch.equal(torch.get_rng_state(), generator)
    assert_same(model.state_dict(), state, 0)


@pytest.mark.slow
def test_a_copy_or_a_saved_model_uses_its_own_weights():
    file = io.BytesIO()
    model, plan = fitted(nn.Sequential(*(Applying(nn.Tanh()) for _ in range(12))).double(), inputs := images(1, 64))
    assert "run" in str(plan)
    expected = after_passes(model, inputs)
    torch.save(model, file)
    copies = copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    for parameter in model.parameters():
        parameter.data.zero_()
    for each in copies:
        assert_same(after_passes(each, inputs), expected)


def test_a_refusal_names_the_least_that_fits():
    model, inputs = UNet().double(), images()
    with pytest.raises(dualtrain.UserError, match="needs at least") as refusal:
        dualtrain.fit_memory(model, inputs, "100KB")
    assert not any("forward" in vars(module) for module in model.modules())
    least = int(re.search(r"\((\d+) bytes\)", str(refusal.value))[1])
    assert dualtrain.fit_memory(model, inputs, least).tensor_bytes <= least


@pytest.mark.parametrize(
    ("inputs", "memory", "words"),
    [
        (torch.ones(2, 3, 8, 8), "min", "must be a tuple"),
        ((torch.ones(2, 5, 8, 8),), "min", "fails on example_inputs.*channels"),
        ((torch.ones(2, 3, 8, 8),), "4 gigs", "such as 4.7GB"),
        ((torch.ones(2, 3, 8, 8),), 4, "a number of bytes"),
    ],
)
def test_a_mistake_is_named(inputs, memory, words):
    with pytest.raises(dualtrain.UserError, match=words):
        dualtrain.fit_memory(UNet(), inputs, memory)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: torch.relu, "needs an nn.Module"),
        (lambda: nn.DataParallel(nn.Linear(2, 2)), "Use DistributedDataParallel"),
        (lambda: torch.compile(nn.Linear(2, 2), backend="eager"), "compiled or scripted"),
        (lambda: nn.LazyLinear(2), "Call it once before"),
    ],
)
def test_a_model_that_cannot_be_served_is_refused(make, words):
    with pytest.raises(dualtrain.UserError, match=words):
        dualtrain.fit_memory(make(), (torch.ones(1, 2),), "min")


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_model_that_checkpoints_by_itself_is_refused(reentrant):
    block = Applying(lambda x: checkpoint(nn.Dropout(0.2), x, use_reentrant=reentrant))
    with pytest.raises(dualtrain.UserError, match="gradient checkpointing"):
        dualtrain.fit_memory(nn.Sequential(block).double(), images(), "min")


def test_a_backbone_in_eval_mode_is_planned_for_training():
    layers = [nn.TransformerEncoderLayer(32, 2, 64, batch_first=True).eval() for _ in range(2)]
    model, inputs = nn.Sequential(*layers).double(), (images()[0][:, 0],)
    assert_same(after_passes(fitted(model, inputs)[0].train(), inputs), after_passes(model.train(), inputs))


def test_it_honours_the_active_autocast_and_leaves_its_cache_clean():
    model, inputs = UNet(), (torch.randn(4, 3, 64, 64),)
    wide = fitted(model, inputs, "1GB")[1].tensor_bytes
    with torch.autocast("cpu", torch.bfloat16):
        assert dualtrain.fit_memory(model, inputs, "1GB").tensor_bytes < 0.65 * wide
        model(inputs[0][:2, :, :8, :8]).sum().backward()
    assert all(type(parameter.grad) is torch.Tensor for parameter in model.parameters())


@pytest.mark.slow
def test_a_model_that_is_compiled_afterwards_stays_exact():
    model, inputs = UNet().double(), images()
    found = after_passes(fitted(model, inputs)[0], inputs, run=lambda own, x: torch.compile(own, backend="eager")(x))
    assert_same(found, after_passes(model, inputs))


class Noting(nn.Module):
    def forward(self, x):
        self.penalty = x.square().mean()
        return x + self.penalty


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        return x * self.calls.clone()


class Swapping(Counting):
    def forward(self, x):
        self.calls.data = self.calls + 1
        return x


class Drawing(nn.Module):
    def __init__(self):
        super().__init__()
        self.generator = torch.Generator().manual_seed(0)

    def forward(self, x):
        return x * torch.rand(x.shape, generator=self.generator)


class Helped(nn.Module):
    def __init__(self):
        super().__init__()
        self.state = SimpleNamespace(calls=0)

    def forward(self, x):
        self.state.calls += 1
        return x * self.state.calls


class Twice(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = Applying(nn.Identity())

    def forward(self, x):
        return self.block(x) * self.block(x.flip(3))


class Reading(nn.Module):
    def forward(self, x):
        return x * len((x.mean((1, 2, 3)) > -9).nonzero())


AWKWARD = {
    "mixes samples": lambda: Applying(lambda x: x - x.mean(0)),
    "draws in Python": lambda: Applying(lambda x: x * random.random()),
    "notes a tensor": lambda: Applying(Noting()),
    "changes a buffer": lambda: Applying(Counting()),
    "has a spectral norm": lambda: nn.utils.parametrizations.spectral_norm(nn.Conv2d(3, 3, 1)),
    "changes its input": lambda: nn.Sequential(nn.LeakyReLU(inplace=True), nn.Conv2d(3, 32, 1), nn.Conv2d(32, 3, 1)),
    "has a spectral norm within": lambda: Applying(nn.utils.parametrizations.spectral_norm(nn.Conv2d(32, 32, 1))),
    "swaps a buffer's data": lambda: Applying(Swapping()),
    "has a generator": lambda: Applying(Drawing()),
    "counts in a helper": lambda: Applying(Helped()),
    "has a synchronised norm": lambda: nn.SyncBatchNorm.convert_sync_batchnorm(Applying(nn.Identity())),
    "looks like its neighbour": lambda: nn.Sequential(*(Applying(partial(torch.softmax, dim=dim)) for dim in (1, 0))),
    "is called twice": Twice,
    "reads a value": lambda: Applying(Reading()),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", AWKWARD)
def test_an_awkward_block_stays_exact_while_the_others_save(name):
    model = nn.Sequential(*(Applying(nn.Dropout(0.1)) for _ in range(3)), AWKWARD[name](), Applying(nn.Tanh())).double()
    inputs, results = images(side=16), []
    small, plan = fitted(model, inputs)
    for each in (small, model):
        random.seed(0)
        results.append(after_passes(each, inputs))
    assert_same(*results)
    assert plan.tensor_bytes < 0.6 * plan.plain_bytes


@pytest.mark.slow
def test_a_detector_saves_in_its_backbone_and_gives_the_same_losses():
    backbone = nn.Sequential(*(Applying(nn.Identity()) for _ in range(4)), nn.Conv2d(3, 8, 16, 16))
    backbone.out_channels = 8
    anchors = torchvision.models.detection.rpn.AnchorGenerator(((32,),), ((1.0,),))
    options = {"min_size": 128, "max_size": 128, "rpn_anchor_generator": anchors, "box_batch_size_per_image": 8}
    model = torchvision.models.detection.FasterRCNN(backbone, 2, **options).double()
    target = {"boxes": torch.tensor([[8, 8, 60, 70]], dtype=torch.float64), "labels": torch.tensor([1])}
    inputs = list(images(2, 128)[0].sigmoid()), [target, target]
    small, plan = fitted(model, inputs)
    assert plan.tensor_bytes < 0.5 * plan.plain_bytes
    assert_same(after_passes(small, inputs), after_passes(model, inputs))


class Decoder(nn.Module):
    """As an FPN's, it takes a list, of which it ignores the first."""

    def __init__(self):
        super().__init__()
        self.sides, self.drop = nn.ModuleList(nn.Conv2d(3, 48, 1) for _ in range(2)), nn.Dropout2d(0.2, inplace=True)
        self.last = nn.Conv2d(48, 3, 1)

    def forward(self, features):
        levels = [side(x).tanh() for side, x in zip(self.sides, features[1:], strict=True)]
        return self.last(self.drop(torch.stack(levels).sum(0)))


class Pyramid(nn.Module):
    def __init__(self):
        super().__init__()
        self.levels = nn.ModuleList(Applying(lambda x: x - x.mean(0)) for _ in range(3))
        self.decoder, self.head = Decoder(), nn.Conv2d(3, 2, 1)
        for level in self.levels:
            level.first, level.norm, level.last = nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4), nn.Conv2d(4, 3, 1)

    def forward(self, x):
        return self.head(self.decoder([x := level(x) for level in self.levels]))


@pytest.mark.slow
def test_a_feature_pyramid_fits_a_third():
    model, inputs = Pyramid().double(), images(8)
    small, plan = fitted(model, inputs)
    assert real_bytes(small, inputs) < real_bytes(model, inputs) / 3
    assert plan.tensor_bytes == pytest.approx(real_bytes(small, inputs), rel=0.1)
    assert_same(after_passes(small, inputs), after_passes(model, inputs))


def _rank_under_ddp(rank, file):
    dist.init_process_group("gloo", f"file://{file}", rank=rank, world_size=2)
    results = []
    for saves in (False, True):
        torch.manual_seed(0)
        model = nn.parallel.DistributedDataParallel(UNet().double())
        torch.manual_seed(rank)
        inputs, optimizer = images(), torch.optim.SGD(model.parameters(), 0.1)
        if saves:
            assert "a few images at a time" in str(dualtrain.fit_memory(model, inputs, "min"))
        for _ in range(3):
            with model.no_sync():
                model(*inputs).sin().mean().backward()
            model(*inputs).cos().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        results.append(model.state_dict())
    assert_same(*results)


@pytest.mark.slow
def test_under_ddp_it_trains_to_the_plain_weights(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(_rank_under_ddp, (tmp_path / "meeting",), nprocs=2)

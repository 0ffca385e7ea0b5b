"""Habits of blocks, of their parents and of training loops that a recomputation or batch chunking could get wrong."""

import random
from types import SimpleNamespace

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call

WIDTH = 12
SETTINGS = {"scale": 1.0, "mixes": False}


class Renorm(nn.BatchNorm2d):
    def forward(self, x):
        with torch.no_grad():
            variance, mean = torch.var_mean(x, (0, 2, 3), correction=0)
            spread = (self.running_var + self.eps).sqrt()
            ratio, shift = (variance + self.eps).sqrt() / spread, (mean - self.running_mean) / spread
        return super().forward(x) * ratio[:, None, None] + shift[:, None, None]


def counted(block, x):
    block.calls += 1
    return x * block.calls.clone()


def averaged(block, x):
    block.calls.data.lerp_(x.detach().mean(), 0.1)
    return x * block.calls.clone()


def with_scaled_gradient(_, x):
    if x.requires_grad:
        x.register_hook(lambda gradient: gradient / gradient.norm())
    return x


BLOCK_HABITS = {
    "drops values": lambda block, x: F.dropout(x, 0.3, block.training),
    "drops copies": lambda block, x: F.dropout(x.repeat(2, 1, 1, 1), 0.3).unflatten(0, (2, -1)).mean(0),
    "drops on a grid of tokens": lambda block, x: F.dropout(
        F.avg_pool2d(x.flatten(2).mT.contiguous().mT.reshape(x.shape), 1), 0.3
    ),
    "skips a batch of one": lambda block, x: x.tanh() if len(x) > 1 else x,
    "treats a small batch otherwise": lambda block, x: x.tanh() if len(x) == 5 else x,
    "scales by a capped size": lambda block, x: x / min(len(x), 4),
    "picks an axis by the size": lambda block, x: x.softmax(1 if len(x) > 2 else 2),
    "reads its batch in another order": lambda block, x: x.reshape(WIDTH, len(x), -1).transpose(0, 1).reshape(x.shape),
    "squeezes": lambda block, x: x * x.mean((2, 3), keepdim=True).squeeze().unsqueeze(2).unsqueeze(3),
    "asks whether gradients are on": lambda block, x: x.tanh() if torch.is_grad_enabled() else x,
    "hooks its gradient": with_scaled_gradient,
    "mixes in eval mode": lambda block, x: x if block.training else x - x.mean(0),
    "mixes behind a flag": lambda block, x: x + x.flip(0) if block.flag else x,
    "mixes behind a global flag": lambda block, x: x + x.flip(0) if SETTINGS["mixes"] else x,
    "draws in Python behind a flag": lambda block, x: x * random.random() if block.flag else x,
    "counts behind a flag": lambda block, x: counted(block, x) if block.flag else x,
    "draws from its own generator": lambda block, x: x * float(block.generator.random()),
    "counts": counted,
    "keeps an average": averaged,
    "reads an attribute": lambda block, x: x * block.scale,
    "reads a nested setting": lambda block, x: x * block.config.rates["scale"][0],
    "reads a global": lambda block, x: x * SETTINGS["scale"],
    "reads a buffer": lambda block, x: x * block.calls.clone(),
    "reads its running statistics": lambda block, x: x * block.norm.running_var.clone()[:, None, None],
    "reads what its parent computed": lambda block, x: x * block.condition,
    "renormalises": lambda block, x: block.renorm(x),
}


class Block(nn.Module):
    def __init__(self, habit):
        super().__init__()
        self.wide, self.narrow = nn.Conv2d(3, WIDTH, 3, padding=1), nn.Conv2d(WIDTH, 3, 1)
        self.norm, self.renorm = nn.BatchNorm2d(WIDTH), Renorm(WIDTH)
        self.habit, self.flag, self.scale, self.condition = habit, False, 1.0, 1.0
        self.config, self.generator = SimpleNamespace(rates={"scale": [1.0]}), np.random.default_rng(0)
        self.register_buffer("calls", torch.ones(()))

    def forward(self, x):
        return x + self.narrow(F.silu(BLOCK_HABITS[self.habit](self, F.silu(self.norm(self.wide(x))))))


def set_scales(block, scale):
    block.scale = block.config.rates["scale"][0] = scale


def for_one_call(net, block, x):
    set_scales(block, 2.0)
    x = block(x)
    set_scales(block, 1.0)
    return x


def in_eval_mode(net, block, x):
    x = block.eval()(x)
    block.train()
    return x


def conditioned(net, block, x):
    block.condition = net.gate.sigmoid()
    return block(x)


def then_changed(net, block, x):
    x = block(x)
    block.calls.add_(1)
    block.wide.bias.data.add_(0.1)
    return x


PARENT_HABITS = {
    "only calls": lambda net, block, x: block(x),
    "sets attributes for one call": for_one_call,
    "sets the mode for one call": in_eval_mode,
    "hands over a tensor": conditioned,
    "changes tensors afterwards": then_changed,
    "calls twice": lambda net, block, x: block(for_one_call(net, block, x)),
}


class Net(nn.Module):
    def __init__(self, block_habits, parent_habit="only calls"):
        super().__init__()
        self.stem, self.blocks = nn.Conv2d(3, 3, 1), nn.ModuleList(map(Block, block_habits))
        self.gate, self.habit = nn.Parameter(torch.ones(())), parent_habit

    def forward(self, x):
        x = self.stem(x)
        for block in self.blocks:
            x = PARENT_HABITS[self.habit](self, block, x)
        return x


def loss_of(output):
    return output.sin().sum()


def two_passes(change):
    """A loop that makes this change between two forward passes, which share one backward pass."""

    def loop(net, x):
        first = loss_of(net(x))
        for block in net.blocks:
            change(block)
        return first + loss_of(net(x.flip(3)))

    return loop


def penalised(net, x):
    (slope,) = torch.autograd.grad(loss := loss_of(net(x := x.clone().requires_grad_())), x, create_graph=True)
    return loss + slope.square().sum()


def frozen_at_first(net, x):
    loss = loss_of(net.requires_grad_(False)(x.clone().requires_grad_()))
    return loss + loss_of(net.requires_grad_()(x))


def with_other_weights(net, x):
    return loss_of(functional_call(net, {name: 1.1 * weight for name, weight in net.named_parameters()}, x))


def hooked_for_one_pass(net, x):
    seen = []
    hook = net.blocks[0].wide.register_forward_hook(lambda _, __, output: seen.append(output) or 2 * output)
    loss = loss_of(net(x))
    hook.remove()
    return loss + seen[0].square().mean()


def twice_backward(net, x):
    (loss := loss_of(net(x))).backward(retain_graph=True)
    return loss


EXACT_LOOPS = {
    "is plain": lambda net, x: loss_of(net(x)),
    "has a short last batch": lambda net, x: loss_of(net(x[:5])),
    "takes a gradient penalty": penalised,
    "turns to eval mode": two_passes(lambda block: block.eval()),
    "turns to training": lambda net, x: loss_of(net.eval()(x)) + loss_of(net.train()(x)),
    "sets attributes": two_passes(lambda block: set_scales(block, 3.0)),
    "sets a flag": two_passes(lambda block: setattr(block, "flag", True)),
    "fills a buffer": two_passes(lambda block: block.calls.data.fill_(3)),
    "replaces a buffer": two_passes(lambda block: setattr(block, "calls", block.calls + 2)),
    "freezes for one pass": frozen_at_first,
    "calls with other weights": with_other_weights,
    "hooks a layer for one pass": hooked_for_one_pass,
    "goes backward twice": twice_backward,
}
REFUSABLE_LOOPS = {
    "moves a weight": two_passes(lambda block: block.wide.bias.detach().add_(0.5)),
    "moves a weight unseen": two_passes(lambda block: block.norm.bias.data.add_(0.5)),
    "sets a global": two_passes(lambda block: SETTINGS.update(scale=3.0)),
    "sets a global flag": two_passes(lambda block: SETTINGS.update(mixes=True)),
}
"""What was there before these changes is gone, or out of the model's reach."""


def after_loop(net, loop, images):
    """The losses, gradients, buffers and the generators' next numbers after two steps."""
    torch.manual_seed(1)
    random.seed(1)
    losses = []
    try:
        for _ in range(2):
            losses.append((EXACT_LOOPS | REFUSABLE_LOOPS)[loop](net, images))
            losses[-1].backward()
    finally:
        SETTINGS.update(scale=1.0, mixes=False)
    gradients = {name: weight.grad for name, weight in net.named_parameters()}
    draws = [float(torch.rand(1)), random.random(), *(block.generator.random() for block in net.blocks)]
    return {"losses": losses, "gradients": gradients, "state": net.state_dict(), "draws": draws}

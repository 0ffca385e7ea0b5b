"""Models as users write them, and one pass of a plain loop."""

import copy

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_leaves


def double_conv(inputs, outputs):
    return nn.Sequential(
        *(nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)),
        *(nn.Conv2d(outputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)),
    )


class UNet(nn.Module):
    def __init__(self, width=8, depth=2, classes=2):
        super().__init__()
        widths = [width * 2**level for level in range(depth + 1)]
        self.downs = nn.ModuleList(map(double_conv, [3, *widths], widths))
        self.pool, self.dropout = nn.MaxPool2d(2), nn.Dropout2d(0.2)
        self.ups = nn.ModuleList(nn.ConvTranspose2d(2 * each, each, 2, 2) for each in widths[-2::-1])
        self.joins = nn.ModuleList(double_conv(2 * each, each) for each in widths[-2::-1])
        self.head = nn.Conv2d(width, classes, 1)

    def forward(self, x):
        skips = []
        for down in self.downs[:-1]:
            skips.append(down(x))
            x = self.pool(skips[-1])
        x = self.dropout(self.downs[-1](x))
        for up, join in zip(self.ups, self.joins, strict=True):
            x = join(torch.cat([skips.pop(), up(x)], 1))
        return self.head(x)


class Applying(nn.Module):
    """A block with a function between its layers."""

    def __init__(self, function):
        super().__init__()
        self.first, self.norm, self.last = nn.Conv2d(3, 32, 3, padding=1), nn.BatchNorm2d(32), nn.Conv2d(32, 3, 1)
        self.function = function

    def forward(self, x):
        return self.last(F.silu(self.function(F.silu(self.norm(self.first(x))))))


def after_passes(model, inputs, passes=2, run=None):
    """Outputs, gradients, buffers and the generator's next number, for a copy of the model."""
    model = copy.deepcopy(model)
    torch.manual_seed(1)
    for _ in range(passes):
        outputs = [leaf for leaf in tree_leaves((run or type(model).__call__)(model, *inputs)) if torch.is_tensor(leaf)]
        sum(output.sin().sum() for output in outputs).backward()
    gradients = {name: parameter.grad for name, parameter in model.named_parameters()}
    return {"outputs": outputs, "gradients": gradients, "state": model.state_dict(), "next": torch.rand(1)}


def assert_same(found, expected, tolerance=1e-9):
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance)

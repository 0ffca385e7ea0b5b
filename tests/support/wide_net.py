"""A plugin whose two equal blocks each hold 1.4 MB of weights, which is more than DDP's first bucket."""

from timm.layers import BatchNormAct2d, DropPath
from torch import nn

import dualtrain

WIDTH = 200


class Block(nn.Module):
    def __init__(self, drop_path):
        super().__init__()
        self.conv = nn.Conv2d(WIDTH, WIDTH, 3, padding=1, bias=False)
        self.norm = BatchNormAct2d(WIDTH, act_layer=nn.SiLU)
        self.mix = nn.Conv2d(WIDTH, WIDTH, 1)
        self.drop_path = DropPath(drop_path)

    def forward(self, x):
        # This mixes samples, if by nothing, so the smallest plan recomputes the compiled block and can't cut it.
        return x + self.drop_path(self.mix(self.norm(self.conv(x)))) + 0 * x.detach().mean()


@dualtrain.register("model")
def wide_net(num_classes, pretrained):
    blocks = nn.Sequential(Block(0.1), Block(0.3))
    return nn.Sequential(
        nn.Conv2d(3, WIDTH, 2, 2), blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(WIDTH, num_classes)
    )

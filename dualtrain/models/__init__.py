"""Models: timm backbones, heads, losses, BatchNorm, LoRA and optimizers.

build.py makes a model from a recipe, and network.py runs a batch through it. norm.py gives BatchNorm a batch that does
not depend on the hardware, with sync_batchnorm.py across devices. adapting.py fits a checkpoint's weights to a model.
"""

"""Models: timm backbones, heads, LoRA and optimizers.

build.py makes a model from a recipe, and network.py runs a batch through it. adapting.py fits a checkpoint's weights to
a model. heads.py pools a bag, with the GRU or the transformer of sequence.py.
saliency.py finds the pixels that drive an output.
"""

"""Train timm models on large images with one recipe, on CUDA and on TPU."""

"""timm models, normalisation groups and freezing."""

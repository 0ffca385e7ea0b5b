"""Image files, from their bytes to pixels and back."""

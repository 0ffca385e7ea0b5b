"""Looking at packed data before hours are spent on it."""

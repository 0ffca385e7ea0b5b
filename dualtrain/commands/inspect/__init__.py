"""`dualtrain inspect`: looking at packed data before hours are spent on it. Start at summary.py."""

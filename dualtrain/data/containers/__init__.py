"""WebDataset tars and TFRecords that other programs wrote: indexed once, and read in place."""

"""From files to batches: packing, shards, sample order, loading and augmentation."""

import os
import re
from collections import Counter
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import dualtrain
from dualtrain.data.shards import ShardSet
from tests.support.tiny import pack_tiny, tiny_pixels, tiny_recipe

SIDE, EPOCHS, SAMPLES = 256, 12, 80


@pytest.mark.slow
def test_memory_and_open_files_stay_flat_and_validation_is_read_anew(tmp_path, monkeypatch):
    shards = pack_tiny(tmp_path, pixels=partial(tiny_pixels, side=SIDE))
    read, reads, usage = ShardSet.read, [], []

    def measured(self, index):
        # Mapped files are left out, since their share changes as other processes come and go.
        (kibibytes,) = re.findall(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())
        usage.append((1024 * int(kibibytes), len(os.listdir("/proc/self/fd"))))
        reads.append(index)
        return read(self, index)

    monkeypatch.setattr(ShardSet, "read", measured)
    overrides = {"train.epochs": EPOCHS, "hardware.workers": 1, "hardware.micro_batch": 4}
    dualtrain.train(tiny_recipe(shards, tmp_path / "run", overrides))
    assert all(Counter(reads)[index] >= EPOCHS for index in range(SAMPLES))
    (early_bytes, early_files), (late_bytes, late_files) = (
        np.min(usage[epoch * SAMPLES : (epoch + 2) * SAMPLES], axis=0) for epoch in (2, EPOCHS - 2)
    )
    # Holding on to what it reads would cost 8 times the data set between the two.
    assert late_bytes - early_bytes < 2 * SAMPLES * 3 * SIDE**2
    assert late_files <= early_files

import logging
import os
import time
from types import SimpleNamespace

import pytest

import dualtrain
from dualtrain.system import cache
from dualtrain.system.cache import DiskCache

BLOCK = bytes(4096)


def filled(root, name, limit_blocks, blocks):
    disk = DiskCache(root, name, limit_blocks * len(BLOCK))
    for number in range(blocks):
        disk.put(str(number), BLOCK)
    return disk


def held(disk):
    return [number for number in range(5) if disk.get(str(number)) == BLOCK]


def test_a_full_cache_keeps_what_it_has(tmp_path):
    assert held(filled(tmp_path, "a", 3, 5)) == [0, 1, 2]


@pytest.mark.parametrize(("idle", "kept"), [(cache.IDLE_SECONDS + 5, ([], [0, 1])), (5, ([0, 1], []))])
def test_only_a_data_set_that_nobody_reads_gives_way(tmp_path, idle, kept):
    first = filled(tmp_path, "a", 2, 2)
    os.utime(tmp_path / "a/bytes", (time.time() - idle,) * 2)
    second = filled(tmp_path, "b", 2, 2)
    assert (held(first), held(second)) == kept


def test_a_ledger_that_a_kill_emptied_is_counted_from_the_files(tmp_path):
    filled(tmp_path, "a", 3, 2)
    (tmp_path / "a/bytes").write_text("")
    assert held(filled(tmp_path, "b", 4, 5)) == [0, 1]


def test_a_nearly_full_disk_costs_one_warning_and_no_error(tmp_path, monkeypatch):
    warnings = []
    monkeypatch.setattr(logging.getLogger("dualtrain"), "warning", lambda text, *parts: warnings.append(text % parts))
    monkeypatch.setattr(cache.shutil, "disk_usage", lambda _: SimpleNamespace(free=10**6))
    monkeypatch.setattr(cache, "_RECHECK_SECONDS", 0)
    assert held(filled(tmp_path, "a", 5, 3)) == []
    assert warnings == [f"Warning: can't add to the cache in {tmp_path}: the disk is nearly full"]


def test_a_folder_that_cannot_be_made_names_the_key(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(dualtrain.UserError, match=r"Set hardware\.cache_dir"):
        cache.cache_folder(str(tmp_path / "file"), "images")

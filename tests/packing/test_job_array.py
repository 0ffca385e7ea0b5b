"""Packing by the tasks of a job array, one after another in this process."""

from functools import partial

import pytest

import dualtrain
from dualtrain.data.dataset import Dataset
from dualtrain.recipe.schema import Data
from tests.support.job_arrays import as_task
from tests.support.tiny import pack_tiny


def content(address):
    shards = Dataset(Data(path=str(address)))
    images = [bytes(shards.read_image(index)) for index in range(len(shards))]
    return shards.ids.to_pylist(), shards.column("label").to_pylist(), images, shards.shapes.levels


@pytest.fixture
def table(tmp_path):
    return pack_tiny(tmp_path / "source", 4, 1).parent / "labels.csv"


@pytest.mark.parametrize(("count", "options"), [(2, {"shard_size": 2}), (7, {"channels": "all"})])
def test_the_last_task_joins_the_parts_into_what_one_process_packs(table, tmp_path, count, options):
    pack = partial(dualtrain.pack, table, tmp_path / "out", **options)
    for task in (*range(count, 1, -1), 2):  # The second is requeued after it has finished.
        as_task(task, count, pack)
    assert not (tmp_path / "out/manifest.json").exists()
    assert as_task(1, count, pack).whole == str(tmp_path / "out")
    assert content(tmp_path / "out") == content(dualtrain.pack(table, tmp_path / "alone", **options).path)


def test_another_array_or_other_options_are_refused(table, tmp_path):
    pack = partial(dualtrain.pack, table, tmp_path / "out")
    as_task(1, 2, pack)
    with pytest.raises(dualtrain.UserError, match="holds part-1-of-2"):
        as_task(2, 3, pack)
    with pytest.raises(dualtrain.UserError, match="different options"):
        as_task(2, 2, partial(pack, size=8))
    with pytest.raises(dualtrain.UserError, match="already holds a packing"):
        as_task(1, 2, partial(dualtrain.pack, table, table.parent / "shards"))


def test_a_part_that_is_named_is_packed_as_outside_an_array(table, tmp_path):
    assert as_task(2, 2, partial(dualtrain.pack, table, tmp_path / "out", part="1/1")).samples == 5

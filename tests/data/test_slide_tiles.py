"""Shards of slides. The reference is their tars, read with `tarfile`."""

import hashlib
import json
import pickle
import shutil
import tarfile
import tempfile
import tracemalloc

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import dualtrain
from dualtrain.data import copies, shards
from dualtrain.data.dataset import Dataset
from dualtrain.data.lineage import Identities
from dualtrain.errors import UserError
from dualtrain.recipe.schema import Data
from dualtrain.system import transfer
from tests.support.instruments import TILE, tissue, write_slide
from tests.support.tables import write_table

COLUMNS = [3, 1, 5, 2, 4, 2]
"""Of each slide's two rows of tiles."""
WHOLE = {"count": 4, "pick": "all"}


@pytest.fixture(autouse=True)
def in_small_pieces(monkeypatch):
    """So that slides straddle the index's batches, and the search for copies takes several passes."""
    monkeypatch.setattr(shards, "_ROWS_AT_ONCE", 7)
    monkeypatch.setattr(copies, "_TILES_A_PASS", 9)


@pytest.fixture(scope="module")
def packed(tmp_path_factory):
    """The last tile of slide 2 is also the last of slide 5. Both tiles of slide 1 are alike."""
    folder, random = tmp_path_factory.mktemp("slides"), np.random.default_rng(0)
    slides = [tissue(random, rows=2, columns=count) for count in COLUMNS]
    last = np.s_[-2 * TILE : -TILE, -2 * TILE : -TILE]
    slides[5][last], slides[1][last] = slides[2][last], slides[1][TILE : 2 * TILE, TILE : 2 * TILE]
    for number, pixels in enumerate(slides):
        write_slide(folder / f"{number}.tif", pixels)
    rows = [{"image": f"{n}.tif", "label": n % 2, "pair": n // 2, "part": "ab"[n > 3]} for n in range(6)]
    table = write_table(folder / "slides.csv", rows)
    return dualtrain.pack(table, folder / "shards", mpp=0.5, tile_size=TILE, format="png", shard_size=4).path


def in_tars(folder):
    """Each slide's tiles and their corners."""
    slides = {}
    for path in sorted(folder.glob("*.tar")):
        with tarfile.open(path) as tar:
            for name in tar.getnames():
                slides.setdefault(name[:9], []).append(tar.extractfile(name).read())
    return [(files[:-1], json.loads(files[-1])["tile_corners"]) for files in slides.values()]


@pytest.mark.parametrize(
    ("keys", "samples"),
    [
        ({}, [[0], [1], [2], [3], [4], [5]]),
        ({"views": WHOLE, "where": {"label": ["1"]}}, [[1], [3], [5]]),
        ({"views": WHOLE | {"by": ["pair"]}}, [[0, 1], [2, 3], [4, 5]]),
    ],
)
@pytest.mark.parametrize("sources", [1, 2])
def test_each_view_is_the_tile_in_the_tar(packed, keys, samples, sources):
    data = Data(path=[{"path": str(packed)}] * sources, **keys)
    opened, slides = Dataset(data), in_tars(packed)
    dataset, shapes = pickle.loads(pickle.dumps((opened, opened.shapes)))
    assert len(dataset) == sources * len(samples)
    for sample, own in enumerate(samples * sources):
        tiles, corners = ([each for slide in own for each in slides[slide][part]] for part in (0, 1))
        rows, views = np.array([sample]), np.arange(shapes.most_views)
        assert [dataset.read(sample * len(views) + view) for view in range(len(tiles))] == tiles
        assert [corner for file in dataset.files_of(sample) for corner in file.corners] == corners
        assert (TILE * shapes.tile_grid[rows, views][: len(tiles), ::-1]).tolist() == corners
        sizes = shapes.bag.sizes[rows, views] if shapes.bag else shapes.sizes[sample]
        assert sizes.tolist() == [[TILE, TILE]] * len(tiles) + [[0, 0]] * (len(views) - len(tiles))
        assert shapes.lengths(rows).tolist() == [len(tiles)]


def test_slides_that_share_one_tile_are_copies(packed):
    assert np.max(Dataset(Data(path=str(packed))).copies, 0).tolist() == [-1, -1, 2, -1, -1, 2]
    found = dualtrain.inspect(packed)
    assert (found.images, found.duplicates, found.unreadable) == (2 * sum(COLUMNS), [["2.tif", "5.tif"]], {})


def test_a_run_knows_a_slide_by_its_tiles(packed):
    of_five, others = (Dataset(Data(path=str(packed), where={"pair": [pair]})) for pair in "21")
    usage = Identities.of(others).usage("run", np.array([0]), np.array([1]), None, [], 1)
    assert Identities.of(of_five).trained_by(usage).tolist() == [False, True]


def test_a_full_temporary_folder_is_named(packed, monkeypatch):
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda: open("/dev/full", "wb", buffering=0))  # noqa: SIM115
    with pytest.raises(UserError, match="Set TMPDIR"):
        shards.ShardSet(packed)


def test_inspect_finds_a_damaged_tile_within_a_slide(packed, tmp_path):
    tar = shutil.copytree(packed, tmp_path / "shards") / "shard-000000.tar"
    tile = in_tars(packed)[2][0][5]
    tar.write_bytes(tar.read_bytes().replace(tile, tile[:-40] + bytes(40)))
    assert list(dualtrain.inspect(tar.parent).unreadable) == ["2.tif"]


def test_a_joined_table_keeps_the_fingerprint_that_stored_runs_have(packed, tmp_path, monkeypatch):
    monkeypatch.setattr("dualtrain.data.dataset._CELLS_AT_ONCE", 4)
    grades = ["it's", "b", "", "d", "e", "f"]
    table = write_table(tmp_path / "t.csv", [{"id": f"{n}.tif", "grade": each} for n, each in enumerate(grades)])
    dataset = Dataset(Data(path=str(packed), table=str(table)))
    cells = [grade for grade, columns in zip(grades, COLUMNS, strict=True) for _ in range(2 * columns)]
    text = repr([[dataset.sources[0].fingerprint], [False]]) + repr(["grade", cells])
    assert dataset.fingerprint == hashlib.sha256(text.encode()).hexdigest()


def with_index(packed, folder, change):
    index, manifest = (
        change(pq.read_table(packed / "index.parquet")),
        json.loads((packed / "manifest.json").read_text()),
    )
    pq.write_table(index, shutil.copytree(packed, folder) / "index.parquet")
    manifest["index_sha256"] = hashlib.sha256((folder / "index.parquet").read_bytes()).hexdigest()
    (folder / "manifest.json").write_text(json.dumps(manifest))
    return manifest


@pytest.mark.parametrize(
    "change",
    [
        lambda index: index[:-1],
        lambda index: index[:0],
        lambda index: index[::-1],
        lambda index: pa.concat_tables([index, index[-1:]]),
        lambda index: index.drop_columns("place"),
    ],
)
def test_an_index_of_other_shards_is_refused(packed, tmp_path, change):
    with_index(packed, tmp_path / "shards", change)
    with pytest.raises(UserError, match="does not describe the shards"):
        shards.ShardSet(tmp_path / "shards")


def test_opening_and_checking_slides_takes_no_ram_for_each_tile(packed, tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "_ROWS_AT_ONCE", 2**12)
    monkeypatch.setattr(copies, "_TILES_A_PASS", 2**12)
    for module in (shards, transfer):
        monkeypatch.setattr(module, "BLOCK_BYTES", 2**14)
    repeats, tiles = 10_000, 10_000 * 2 * sum(COLUMNS)

    def with_more_tiles(index):
        index = index.take(np.arange(len(index)).repeat(repeats))
        return index.set_column(index.column_names.index("crc32"), "crc32", pa.array(np.arange(tiles), pa.uint32()))

    manifest = with_index(packed, tmp_path / "shards", with_more_tiles)
    for shard in manifest["shards"]:
        shard["images"] *= repeats
    (tmp_path / "shards/manifest.json").write_text(json.dumps(manifest))
    in_arrow = pa.total_allocated_bytes()
    tracemalloc.start()
    try:
        identities = Identities.of(dataset := Dataset(Data(path=str(tmp_path / "shards"), views=WHOLE)))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert dataset.shapes.bag.lengths.sum() == tiles and identities.samples == len(COLUMNS)
    assert peak + pa.total_allocated_bytes() - in_arrow < 4 * tiles

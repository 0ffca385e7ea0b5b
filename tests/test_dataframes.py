import importlib

import pytest

import dualtrain
from tests.support.results import read_table
from tests.support.tables import table_row
from tests.support.tiny import tiny_recipe

ROWS = [{name: None if cell == "" else cell for name, cell in table_row(index).items()} for index in range(96)]


@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_a_frame_does_what_its_csv_file_does(library, table_shards, tmp_path):
    frame, images = importlib.import_module(library).DataFrame(ROWS), table_shards.parent / "images"
    packed = dualtrain.pack(frame, tmp_path / "shards", images=images)
    assert [path.read_bytes() for path in packed.path.glob("*.tar")] == [
        path.read_bytes() for path in table_shards.glob("*.tar")
    ]
    extra = type(frame)({"image": [row["image"] for row in ROWS], "colour": [row["label"] for row in ROWS]})
    keys = {"data.table": extra, "data.label": "colour", "data.inputs": "age", "hardware.cache_dir": tmp_path}
    run = dualtrain.train(tiny_recipe(table_shards, tmp_path / "run", keys))
    assert dualtrain.train(tiny_recipe(table_shards, tmp_path / "run", keys)).summary == run.summary
    expected = read_table(dualtrain.predict(run.dir, table_shards, tmp_path / "out.csv").path)
    result = getattr(dualtrain.predict(run.dir, frame, images=images), f"to_{library}")()
    assert type(result) is type(frame) and list(result["id"]) == [row["id"] for row in expected]
    assert list(result["score_red"]) == pytest.approx([float(row["score_red"]) for row in expected], abs=1e-6)
    assert list(getattr(dualtrain.evaluate(run.dir), f"to_{library}")()["metric"]) == ["accuracy", "loss"]


def test_pandas_paths_a_named_index_and_mixed_cells_become_text(table_shards, tmp_path):
    import pandas as pd

    paths = sorted((table_shards.parent / "images").iterdir())[:3]
    frame = pd.DataFrame(
        {"path": paths, "label": [1, "x", None], 7: [1.0, None, 2.5]}, pd.Index(list("abc"), name="key")
    )
    assert dualtrain.pack(frame.iloc[::-1], tmp_path / "shards").columns == ("key", "path", "label", "7")
    assert frame["path"].iloc[0] == paths[0]

import pytest

from dualtrain.errors import UserError
from dualtrain.packing.listing import list_samples


def samples_of(folder, files):
    for name in files:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()
    return list_samples(folder, None, None)


@pytest.mark.parametrize(
    ("files", "columns"),
    [
        (["cat/1.jpg", "dog/old/1.jpg"], {"label": ["cat", "dog"]}),
        (["car/1.jpg", "train/red/1.jpg"], {"label": ["car", "train"]}),
        (["1.jpg", "2.jpg"], {}),
        (["images/cat/1.jpg", "images/dog/1.jpg"], {"label": ["cat", "dog"]}),
        (["all/test/a/1.jpg", "all/train/a/1.jpg"], {"split": ["test", "train"], "label": ["a", "a"]}),
        (["seg_test/a/1.jpg", "seg_train/a/1.jpg"], {"split": ["seg_test", "seg_train"], "label": ["a", "a"]}),
        (["test tube/1.jpg", "train/1.jpg", "van/1.jpg"], {"label": ["test tube", "train", "van"]}),
        (
            ["test/unknown/1.jpg", "train/a/images/1.jpg", "train/b/images/1.jpg", "val/images/1.jpg"],
            {"split": ["test", "train", "train", "val"], "label": ["", "a", "b", ""]},
        ),
        (["1.jpg", "cat/1.jpg"], {"label": ["", "cat"]}),
        (
            ["seg_pred/seg_pred/1.jpg", "seg_test/seg_test/a/1.jpg", "seg_train/seg_train/b/1.jpg"],
            {"split": ["seg_pred", "seg_test", "seg_train"], "label": ["", "a", "b"]},
        ),
        (["train/images/a/1.jpg", "val/images/b/1.jpg"], {"split": ["train", "val"], "label": ["a", "b"]}),
        (["cat/test/1.jpg", "dog/train/1.jpg"], {"split": ["test", "train"], "label": ["cat", "dog"]}),
        (["test/1.jpg", "train/1.jpg"], {"split": ["test", "train"]}),
        (
            ["Val/cat/1.jpg", "test/1.jpg", "train/dog/1.jpg"],
            {"split": ["Val", "test", "train"], "label": ["cat", "", "dog"]},
        ),
    ],
)
def test_folders_give_labels_and_splits(tmp_path, files, columns):
    samples = samples_of(tmp_path, files)
    assert (samples.ids, samples.columns) == (files, columns)


@pytest.mark.parametrize("table", ["labels.csv", "labels.TSV", "labels.parquet"])
def test_the_folder_round_a_table_is_not_taken_for_one_class(tmp_path, table):
    with pytest.raises(UserError, match=f"{table} as SOURCE"):
        samples_of(tmp_path, [table, "images/1.jpg"])

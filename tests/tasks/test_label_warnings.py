"""Labels and splits as tables really hold them: read as they were meant, or else named in a warning."""

import pytest

import dualtrain
from dualtrain.data.dataset import Dataset
from dualtrain.tasks.labels import read_labels
from tests.support.scans import save_set, save_table
from tests.support.tiny import tiny_pixels

COUNT = 24


def repeated(cells):
    return [cells[index % len(cells)] for index in range(COUNT)]


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    folder = tmp_path_factory.mktemp("doubts")
    return dualtrain.pack(
        save_set(folder, list(map(tiny_pixels, range(COUNT))), label=repeated("ab")), folder / "s"
    ).path


@pytest.fixture
def read(shards, tmp_path):
    """Gives the labels and the warnings, for columns whose cells are repeated."""

    def read(keys=(), **columns):
        cells = {name: repeated(values) for name, values in columns.items()}
        table = save_table(tmp_path / "t.csv", image=[f"{index}.png" for index in range(COUNT)], **cells)
        data = {"path": str(shards), "table": str(table), "validation": {"folds": 2}}
        recipe = dualtrain.load_recipe({"data": data, "model": {"name": "none"}}, dict(keys))
        dataset = Dataset.of(recipe)
        labels = read_labels(dataset, recipe.data, recipe.task)
        return labels, "\n".join([*dataset.notes, *labels.notes, *labels.warnings(recipe.task)])

    return read


MULTILABEL = {"task.kind": "multilabel"}


@pytest.mark.parametrize(
    "form", ["{}|{}", "{}; {}", "{}, {}", "{} {}", "{}+{}", "{}\n{}", '["{}", "{}"]', "['{}', '{}']", "['{}' '{}']"]
)
def test_several_labels_in_a_cell(read, form):
    alone = form.replace("{}", "{0}", 1).split("{0}")[0] + "{}" + form.rpartition("{}")[2]
    cells = [alone.format("Oak"), alone.format("Elm"), form.format("Elm", "Oak"), alone.format("Bare Ground")]
    labels, warnings = read(MULTILABEL, label=cells)
    assert (labels.classes, warnings) == (["Bare Ground", "Elm", "Oak"], "")
    assert labels.truth[:4].tolist() == [[0, 0, 1], [0, 1, 0], [0, 1, 1], [1, 0, 0]]


@pytest.mark.parametrize(
    "words", ["Yes/no", "Y/N", "TRUE/False", "x/", "1/", "present/absent", "ja/nein", "1.0/0.0", "\u2713/"]
)
def test_presence_and_absence(read, words):
    yes, no = words.split("/")
    labels, warnings = read(MULTILABEL | {"data.label": ["a", "b"]}, a=[yes, no, no], b=[no, yes, yes])
    assert (labels.truth[:3].tolist(), warnings) == ([[1, 0], [0, 1], [0, 1]], "")
    assert read({"task.kind": "binary"}, label=[yes, no, no])[0].truth[:3, 0].tolist() == [1, 0, 0]


@pytest.mark.parametrize(
    ("keys", "columns", "warning"),
    [
        ({}, {"label": ["Elm", "Oak", "Elm|Oak"]}, "'Elm|Oak' counts as one class"),
        ({"data.validation": None}, {"label": [f"id{n}" for n in range(COUNT)]}, "column of ids"),
        (
            {"data.validation": {"column": "s", "value": "v"}},
            {"label": "abc", "s": "ttv"},
            "no training sample has 'c'",
        ),
    ],
)
def test_what_cannot_have_been_meant_is_named(read, keys, columns, warning):
    assert warning in read(keys, **columns)[1]


def test_an_input_with_decimal_commas_is_a_number_and_an_ambiguous_one_is_refused(read):
    keys = {"data.inputs": "dose", "data.validation": None}
    (dose,) = read(keys, dose=["0,500", "1,250", "2,750"])[0].encoding.inputs
    assert (dose.categories, dose.mean) == (None, 1.5)
    with pytest.raises(dualtrain.UserError, match=r"'1,250' .* is ambiguous: it may be 1250 or 1\.250"):
        read(keys, dose=["1,250", "2,750"])


@pytest.mark.parametrize(
    ("where", "kept"),
    [
        ({"site": "A"}, [0]),
        ({"site": ["A", "B"]}, [0, 1]),
        ({"site": {"without": [None, "A"]}}, [1, 2]),
        ({"site": {"not": "A"}, "age": {"min": 20, "max": 30}}, [1, 2]),
        ({"fine": True}, [0, 3]),
    ],
)
def test_where_keeps_rows_by_their_cells(read, where, kept):
    columns = {"site": ["A", "B", "C", ""], "age": [10, 20, 30, ""], "fine": ["True", "False", "False", "TRUE"]}
    labels, _ = read({"data.where": where, "data.validation": None}, label=list(range(COUNT)), **columns)
    assert labels.classes == [str(index) for index in range(COUNT) if index % 4 in kept]


def test_where_reads_the_kept_images_and_refuses_a_cell_that_no_row_has(shards):
    recipe = {"data": {"path": str(shards)}, "model": {"name": "none"}}
    whole, half = (Dataset.of(dualtrain.load_recipe(recipe, keys)) for keys in ([], ["data.where.label=b"]))
    assert [half.read(index) for index in range(len(half))] == [whole.read(index) for index in range(1, COUNT, 2)]
    with pytest.raises(dualtrain.UserError, match="no row's label is 'B'"):
        Dataset.of(dualtrain.load_recipe(recipe, ["data.where.label.without=B"]))


def test_a_bare_cell_among_lists_is_one_label(read):
    labels, warnings = read(MULTILABEL, label=["['Elm', 'Oak']", "['Elm']", "['Oak']", "No Finding"])
    assert (labels.classes, warnings) == (["Elm", "No Finding", "Oak"], "")


@pytest.mark.parametrize("cells", ["YNX", "TFN"])
def test_three_letters_are_never_merged_into_yes_and_no(read, cells):
    with pytest.raises(dualtrain.UserError, match="a binary task needs two classes"):
        read({"task.kind": "binary"}, label=cells)


@pytest.mark.parametrize("cells", [["\u2717", "\u2713"], ["no_mask", "mask"]])
def test_ordinary_pairs_draw_no_warning(read, cells):
    labels, warnings = read({"task.kind": "binary", "task.positive": cells[1]}, label=cells)
    assert (labels.classes, warnings) == (cells, "")


def test_where_takes_the_forms_that_pandas_gives_a_number_and_a_blank(read):
    assert len(read({"data.where.f": 1}, f=["1", "1.0", "2"])[0].truth) == 16
    assert len(read({"data.where.f.without": None}, f=["1", "NA", "2"])[0].truth) == 16


def test_the_classes_are_described_with_their_counts(read):
    assert read(label="aab")[0].summary() == "2 classes, with their training/validation samples: 'a' 8/8, 'b' 4/4."

import shutil
import sys
from pathlib import Path

import pytest

from dualtrain.cli.main import main
from tests.support.layouts import ROOT, run
from tests.support.results import largest_difference, read_log, read_summary, read_table, read_weights
from tests.support.tiny import write_recipe


@pytest.fixture
def command(recipe, tiny_shards, tmp_path, monkeypatch, capsys):
    """Runs the command in a folder with r.yaml, labels.csv, images/ and shards/. Gives status and output."""
    shutil.copytree(tiny_shards.parent, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    write_recipe("r.yaml", recipe)

    def command(line):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["dualtrain", *line.split()])
        with pytest.raises(SystemExit) as ending:
            main()
        return ending.value.code, capsys.readouterr()

    return command


def assert_refused(result, *words):
    status, output = result
    assert status == 2
    assert output.err.startswith("Error: ")
    assert "\nError: " not in output.err
    assert "Traceback" not in output.err
    assert [word for word in words if word not in output.err] == []


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def test_the_starter_recipe_takes_a_csv_to_predictions(command):
    shutil.copy(ROOT / "configs/starter.yaml", "starter.yaml")
    assert command("pack labels.csv shards/mine --size 512")[0] == 0
    small = "model.name=tiny_norm_net model.pretrained=false train.image_size=16 train.lr=0.05 hardware.backend=cpu"
    assert command(f"train starter.yaml {small}")[0] == 0
    status, output = command("predict runs/mine --input images --out out.csv --backend cpu")
    assert (status, output.out) == (0, "Wrote 80 rows to out.csv.\n")
    truth = {row["image"]: row["label"] for row in read_table("labels.csv")}
    assert sum(row["prediction"] == truth[row["id"]] for row in read_table("out.csv")) > 60


def test_the_run_folder_has_its_files_and_its_recipe_repeats_the_run(command):
    assert command("train r.yaml data.path=shards augment.flip=both model.args.drop_rate=0.2 run.log_every=3")[0] == 0
    names = {"recipe.yaml", "plan.json", "metrics.jsonl", "model.safetensors", "predictions.csv", "checkpoints"}
    assert names <= {path.name for path in Path("run").iterdir()}
    summary = read_summary("run")
    assert (summary["status"], summary["step"]) == ("finished", 8)
    assert all(summary[key] > 0 for key in ("images_per_second", "peak_host_bytes"))
    assert [row["step"] for row in read_log("run")] == [1, 3, 4, 6, 8]
    assert [row["step"] for row in read_log("run", "validation")] == [4, 8]
    assert command("train run/recipe.yaml run.dir=again")[0] == 0
    assert largest_difference(read_weights("run"), read_weights("again")) == 0


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("train absent.yaml", ["absent.yaml", "No such file"]),
        ("train labels.csv", ["labels.csv is not a recipe"]),
        ("train r.yaml data.path=absent", ["absent does not exist", "dualtrain pack"]),
        ("train r.yaml data.path=images", ["images is not a folder of shards"]),
        ("train r.yaml data.label=lable", ["no column lable", "Did you mean label?"]),
        ("train r.yaml data.validation.column=part", ["no column part"]),
        ("train r.yaml data.validation.value=valid", ["'valid'", "'train', 'val'"]),
        ("train r.yaml train.epoch=3", ["unknown key train.epoch", "train.epochs"]),
        ("train r.yaml model.name=resnet18x", ["no model resnet18x", "Did you mean"]),
        ("train r.yaml model.name=resnet18.a9", ["resnet18.a1_in1k"]),
        ("train r.yaml model.pretrained=true", ["model.pretrained=false"]),
        ("train r.yaml model.name=test_resnet model.args.dropout=0.1", ["dropout"]),
        ("train r.yaml model.args.checkpoint_path=x.pth", ["can't set checkpoint_path"]),
        ("train r.yaml train.optimizer=adamww", ["Did you mean adamw?"]),
        ("train r.yaml train.optimizer_args.beta=1", ["beta"]),
        ("train r.yaml train.freeze=stemm", ["Did you mean stem?"]),
        ("train r.yaml train.freeze=10", ["covers all 10"]),
        ("train r.yaml train.image_size=2", ["train.image_size [2, 2]"]),
        ("train r.yaml train.norm_batch=1", ["train.norm_batch 1"]),
        ("train r.yaml train.batch_size=128", ["exceeds the 64 training samples"]),
        ("train r.yaml hardware.micro_batch=2", ["use 4 or 8 or 16"]),
        ("train r.yaml run.dir=labels.csv", ["run.dir labels.csv"]),
        ("pack absent.csv out", ["absent.csv"]),
        ("pack labels.csv out --image-column file", ["no column file"]),
        ("predict shards --input images --out out.csv", ["not a dualtrain run folder"]),
        ("demo --out images", ["not the demo's"]),
    ],
)
def test_a_mistake_exits_2_with_one_message_and_writes_nothing(command, line, words):
    before = contents(".")
    assert_refused(command(line), *words)
    assert contents(".") == before


def test_a_missing_image_is_refused_by_its_row(command):
    Path("images/0003.png").unlink()
    assert_refused(command("pack labels.csv out"), "0003.png", "row 5")


def test_an_empty_label_is_refused_by_its_id(command):
    Path("labels.csv").write_text(Path("labels.csv").read_text().replace("0003.png,blue", "0003.png,"))
    assert command("pack labels.csv out")[0] == 0
    assert_refused(command("train r.yaml data.path=out"), "is empty", "0003.png")
    assert not Path("run").exists()


def test_a_truncated_shard_is_refused_by_its_name(command):
    shard = Path("shards/shard-000000.tar")
    shard.write_bytes(shard.read_bytes()[:-20000])
    assert_refused(command("train r.yaml data.path=shards"), "shard-000000.tar is truncated")
    assert not Path("run").exists()


def test_no_command_overwrites_another_run_or_packing(command):
    assert command("train r.yaml")[0] == 0
    Path("mine").mkdir()
    Path("mine/predictions.csv").write_text("mine")
    before = contents(".")
    assert_refused(command("train r.yaml train.lr=0.2"), "train.lr was 0.1")
    assert_refused(command("train r.yaml run.dir=mine"), "dualtrain did not write it")
    assert_refused(command("pack labels.csv shards --size 8"), "shards")
    assert_refused(command("pack labels.csv run"), "run")
    assert_refused(command("predict run --input shards --out run/predictions.csv"), "belongs to a run")
    assert command("train r.yaml")[0] == 0
    assert contents(".") == before


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["torchrun", pytest.param("xla", marks=pytest.mark.xla)])
def test_a_batch_that_the_replicas_cannot_share_is_refused_once(recipe, tmp_path, layout):
    path = write_recipe(tmp_path / "recipe.yaml", recipe)
    result = run(layout, "train", path, "train.batch_size=15", "train.norm_batch=5", status=None)
    assert result.stderr.count("Error: train.batch_size 15 can't be shared equally") == 1
    if layout == "xla":
        assert result.returncode == 2
        assert "Traceback" not in result.stderr
    else:  # torchrun exits 1, whatever its ranks did, and adds a report of its own.
        assert "exitcode: 2" in result.stderr
    assert not (tmp_path / "run").exists()

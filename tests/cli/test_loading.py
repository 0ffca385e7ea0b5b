import json
import os
import subprocess
import sys

import pytest

import dualtrain
from tests.support.forks import SEARCH_PATH
from tests.support.layouts import ROOT
from tests.support.tasks import STAGED
from tests.support.tiny import write_recipe

# Each runs the command. One then tells whether torch was imported, and the other ends where that begins.
TELLING = "import atexit, sys; atexit.register(lambda: print('torch' in sys.modules))"
ENDING = (
    "import os, sys; sys.addaudithook(lambda event, given: (event, *given[:1]) == ('import', 'torch') and os._exit(7))"
)
WITH_RECIPE = [
    "train r.yaml",
    "plan r.yaml",
    "find-lr r.yaml",
    "inspect r.yaml",
    "embed r.yaml --out f.parquet",
]


@pytest.fixture
def command(recipe, tmp_path):
    write_recipe(tmp_path / "r.yaml", recipe)

    def command(prelude, line, stdin=None, **variables):
        return subprocess.run(
            [sys.executable, "-c", f"{prelude}\nfrom dualtrain.cli.main import main; main()", *line.split()],
            cwd=tmp_path,
            env=os.environ | {"PYTHONPATH": SEARCH_PATH} | variables,
            input=stdin,
            capture_output=True,
            text=True,
        )

    return command


@pytest.mark.parametrize("line", [*WITH_RECIPE, "probe r.yaml --features f.parquet --out o.csv", "inspect shards"])
def test_a_mistyped_override_is_refused_without_torch(command, line):
    result = command(TELLING, f"{line} train.epoch=3")
    assert (result.returncode, result.stdout) == (2, "False\n")
    assert "unknown key train.epoch. Did you mean train.epochs?" in result.stderr and "Loading" not in result.stderr


def test_a_mistyped_key_in_the_file_is_refused_without_torch(command, tmp_path):
    (tmp_path / "r.yaml").write_text((tmp_path / "r.yaml").read_text().replace("batch_size:", "batchsize:"))
    result = command(TELLING, "train r.yaml")
    assert (result.returncode, result.stdout) == (2, "False\n")
    assert "Error: r.yaml: unknown key train.batchsize" in result.stderr


@pytest.mark.parametrize("line", [*WITH_RECIPE, "predict run --input images --out o.csv", "explain run", "demo"])
def test_a_line_comes_before_torch_is_imported(command, line):
    result = command(ENDING, line)
    assert (result.returncode, result.stdout) == (7, "")
    assert result.stderr.endswith(f"Loading torch for {line.split()[0]}.\n")


def test_only_the_first_rank_says_it(command):
    result = command(ENDING, "train r.yaml", LOCAL_RANK="1")
    assert (result.returncode, result.stderr) == (7, "")


@pytest.mark.slow
def test_a_recipe_from_a_pipe_is_read_once_and_the_output_stays_json(command):
    recipe = "{data: {path: absent}, model: {name: test_resnet, pretrained: false}, train: {image_size: 32}}"
    result = command("", "plan /dev/stdin --json --target t4", recipe)
    assert json.loads(result.stdout)["target"] == "t4"


def test_a_checked_recipe_is_the_same_when_the_command_checks_it_again(recipe):
    recipes = [*map(dualtrain.load_recipe, (ROOT / "configs").glob("*.yaml")), dualtrain.load_recipe(recipe, STAGED)]
    assert list(map(dualtrain.load_recipe, recipes)) == recipes

import warnings

import pytest
import torch

import dualtrain
from dualtrain.commands.doctor.findings import as_table
from dualtrain.commands.doctor.selftest.runs import run_selftest
from dualtrain.commands.doctor.selftest.verdicts import ROUNDING
from dualtrain.recipe.schema import Hardware
from tests.support import layouts
from tests.support.results import largest_difference, read_log, read_summary, read_table, read_weights
from tests.support.tiny import tiny_recipe, write_recipe

pytestmark = pytest.mark.cuda


@pytest.fixture
def trained(tiny_shards, tmp_path):
    def train(name, *overrides):
        recipe = tiny_recipe(tiny_shards, tmp_path / name, ["hardware.backend=cuda", "train.clip_grad=0.5"])
        return dualtrain.train(recipe, overrides).dir

    return train


@pytest.mark.parametrize("micro_batch", [4, 16])
def test_fp32_equals_the_cpu_with_and_without_accumulation(trained, micro_batch):
    on_gpu = trained("gpu", "hardware.precision=fp32", f"hardware.micro_batch={micro_batch}")
    assert largest_difference(read_weights(on_gpu), read_weights(trained("cpu", "hardware.backend=cpu"))) < 1e-4


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_differs_from_fp32_by_rounding(trained, precision):
    half, full = (read_weights(trained(name, f"hardware.precision={name}")) for name in (precision, "fp32"))
    assert 0 < largest_difference(half, full) < ROUNDING[precision]


def test_cudnns_search_changes_only_the_rounding(trained):
    plain, tuned = (trained(name, "hardware.precision=fp32", f"hardware.autotune={name}") for name in ("false", "true"))
    assert largest_difference(read_weights(plain), read_weights(tuned)) < 1e-4


def test_fp16_overflow_redoes_the_step_at_a_lower_scale(trained, monkeypatch):
    from dualtrain.training import startup
    from dualtrain.training.state import Progress, State

    usual = trained("usual", "hardware.precision=fp16")
    progress = Progress(loss_scale=2.0**40)
    monkeypatch.setattr(startup, "State", lambda model, optimizer: State(model, optimizer, progress))
    overflowed = trained("overflowed", "hardware.precision=fp16")
    assert progress.loss_scale < 2**24
    assert read_summary(overflowed)["dropped_steps"] == 0
    assert [row["step"] for row in read_log(overflowed)] == list(range(1, 9))
    assert largest_difference(read_weights(overflowed), read_weights(usual)) < 1e-2


def test_nccl_with_one_rank_equals_a_plain_process(trained, tiny_shards, tmp_path):
    settings = ["hardware.backend=cuda", "hardware.precision=fp32", "train.clip_grad=0.5"]
    recipe = write_recipe(tmp_path / "recipe.yaml", tiny_recipe(tiny_shards, tmp_path / "nccl", settings))
    result = layouts.run("torchrun", "train", recipe, replicas=1, env={"NCCL_DEBUG": "VERSION"})
    assert "NCCL version" in result.stdout + result.stderr
    assert largest_difference(read_weights(tmp_path / "nccl"), read_weights(trained("alone", *settings))) < 1e-5


def test_a_run_moves_from_the_gpu_to_the_cpu_and_back(trained):
    settings = ["hardware.precision=fp32", "train.optimizer=adamw", "train.lr=1e-2"]
    trained("moved", *settings, "run.stop_at_step=3")
    trained("moved", *settings, "run.stop_at_step=5", "hardware.backend=cpu")
    assert largest_difference(read_weights(trained("moved", *settings)), read_weights(trained("one", *settings))) < 1e-4


def test_each_further_step_waits_for_the_gpu_once(trained):
    def waits(name, epochs):
        torch.cuda.set_sync_debug_mode("warn")
        try:
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                trained(name, "data.validation=null", "train.optimizer=adamw", f"train.epochs={epochs}")
        finally:
            torch.cuda.set_sync_debug_mode("default")
        return sum("synchronizing" in str(warning.message) for warning in caught)

    waits("warm", 1)
    assert waits("long", 3) - waits("short", 1) == 10  # Two more epochs of five steps.


def test_every_row_of_the_full_checkup_holds():
    findings = run_selftest(Hardware(backend="cuda"), timeout=90)
    print(as_table(findings))
    levels = {finding.check: finding.level for finding in findings if finding.level != "skipped"}
    assert levels == dict.fromkeys(["machine", "agreement", "resume", "memory", "speed", "precision"], "ok")


def test_the_demo_learns_on_the_gpu(tmp_path, capfd):
    result = dualtrain.demo(tmp_path / "demo")
    assert "x cuda" in capfd.readouterr().err
    assert result.run.metrics["accuracy"] > 0.9
    on_raw_files = {row["id"]: row["prediction"] for row in read_table(result.predictions.path)}
    in_validation = read_table(result.run.dir / "predictions.csv")
    assert all(on_raw_files[row["id"]] == row["prediction"] for row in in_validation)


def test_compiled_blocks_learn_the_same(trained):
    settings = ["hardware.precision=fp32", "model.args.drop_rate=0.2"]
    compiled, eager = (read_weights(trained(flag, *settings, f"hardware.compile={flag}")) for flag in ("true", "false"))
    assert largest_difference(compiled, eager) < 1e-4

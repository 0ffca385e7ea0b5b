from functools import partial

import pytest

import dualtrain
from dualtrain.backends.processes.isolated import run_isolated
from dualtrain.backends.processes.launcher import ProcessLauncher
from dualtrain.commands.doctor import checkup
from dualtrain.commands.doctor.findings import Finding
from dualtrain.commands.doctor.selftest import runs, verdicts
from dualtrain.commands.doctor.selftest.runs import initial_weights
from dualtrain.commands.doctor.selftest.workloads import Workloads
from dualtrain.recipe.schema import Hardware
from tests.support import layouts
from tests.support.planted import with_fault

ROWS = ("agreement", "replicas", "resume", "memory", "speed")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "key", "skipped"),
    [
        ("single", "hardware.replicas=2", ""),
        pytest.param("xla", "hardware.backend=xla", "memory", marks=pytest.mark.xla),
    ],
)
def test_it_passes_on_replicas_and_prints_one_table(layout, key, skipped):
    lines = layouts.run(layout, "doctor", "--full", key, replicas=2).stdout.splitlines()
    levels = dict([cell.strip() for cell in line.split("|")[1:3]] for line in lines)
    assert [levels[row] for row in ROWS] == ["skipped" if row == skipped else "ok" for row in ROWS]
    assert any("| 2 x " in line for line in lines)


@pytest.mark.slow
@pytest.mark.parametrize("fault", [None, *ROWS])
def test_a_planted_fault_fails_its_own_row(monkeypatch, fault):
    def launch(launcher, work, seconds, variables):
        work = partial(with_fault, fault, work) if fault else work
        return run_isolated(launcher, work, seconds) if isinstance(launcher, ProcessLauncher) else launcher.launch(work)

    monkeypatch.setattr(runs, "run_isolated", launch)
    monkeypatch.setattr(checkup, "_installation", lambda _: [])
    if fault:
        monkeypatch.setattr(runs._SelfTest, "results" if fault in ROWS[3:] else "memory_and_speed", lambda _: [])
    findings = dualtrain.doctor(full=True, overrides={"hardware.replicas": 2 if fault == "replicas" else 1})
    assert [each.check for each in findings if each.level == "error"] == ([fault] if fault else [])


def test_a_run_that_crashes_is_a_row_and_the_command_exits_with_1(monkeypatch):
    from typer.testing import CliRunner

    from dualtrain.cli.main import app

    def crash(*_, **__):
        raise dualtrain.RunError("it crashed with SIGSEGV")

    monkeypatch.setattr(runs._SelfTest, "_train", crash)
    monkeypatch.setattr(checkup, "_installation", lambda _: [Finding("disk", "ok", "a | b")])
    result = CliRunner().invoke(app, ["doctor", "--full"])
    assert result.exit_code == 1 and "| error   | A run failed: it crashed with SIGSEGV |" in result.stdout
    assert r"a \| b" in result.stdout


@pytest.mark.parametrize(("peak", "level"), [(1001, "error"), (1000, "ok"), (910, "ok"), (900, "warning")])
def test_an_accelerators_peak_must_not_pass_the_prediction(peak, level):
    assert verdicts.predicted_memory(1000, peak).level == level


@pytest.mark.parametrize(("full", "key"), [(True, "train.epochs=3"), (False, "hardware.replicas=2")])
def test_a_key_that_would_have_no_effect_is_refused(full, key):
    with pytest.raises(dualtrain.UserError, match="only hardware keys"):
        dualtrain.doctor(full=full, overrides=[key])


@pytest.mark.slow
def test_the_row_for_precision_takes_bf16s_rounding_and_not_gradients_of_half_the_size(tmp_path):
    small = Workloads(tmp_path, Hardware(backend="cpu"), 1, False).small
    recipes = small("fp32"), small("bf16", precision="bf16"), dualtrain.load_recipe(small("half"), {"train.lr": 0.025})
    reference, *others = (dualtrain.train(recipe).dir for recipe in recipes)
    findings = [verdicts.same_learning("", run, reference, initial_weights(recipes[0]), "bf16") for run in others]
    assert [finding.level for finding in findings] == ["ok", "error"]

import json
import math
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import psutil
import pytest

import dualtrain
from benchmarks.race import contestants, turns
from benchmarks.race.contestants import Contestant
from benchmarks.race.heat import Heat, Result, measure, speedups_taken, trial_verdicts
from benchmarks.race.processes import Failed, OutOfTime, run
from benchmarks.race.table import table
from benchmarks.race.targets import verdicts
from benchmarks.race.workloads import WORKLOADS, Workload, draw_images
from tests.support.layouts import ROOT

ON_A_GPU = Heat(WORKLOADS["b2-1024"], "data", "out", "cuda", "bf16", 4)


def at(**speeds):
    return {name.replace("_", "-"): [Result(speed, 1, 2)] for name, speed in speeds.items()}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["dualtrain", "eager"])
def test_the_clock_sees_each_real_step_and_no_other(name, tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    workload = Workload("test_resnet", 32, 2, passes=2, steps=5)
    heat = Heat(workload, str(tmp_path / "data"), str(tmp_path), "cpu", "fp32", 1, cache=str(tmp_path / "cache"))
    draw_images(workload, tmp_path / "data")
    result = measure(heat, contestants.lineup(Path("train.py"))[name].commands(heat))
    assert len(json.loads((tmp_path / "clock.json").read_text())["steps"]) == 5
    assert result.first_step_seconds < result.seconds and result.ways == {"dualtrain": "plain", "eager": None}[name]


def test_each_peer_can_compile_and_dualtrain_is_left_to_choose(tmp_path):
    heat, everyone = replace(ON_A_GPU, out=str(tmp_path), cache="kept"), contestants.lineup(Path("train.py"))
    assert set(everyone) == set(contestants.NAMES)
    for name in set(everyone) - {"dualtrain"}:
        (command,) = everyone[name].commands(heat)
        compiles = "--torchcompile" in command if "timm" in name else Heat.from_json(command[-1]).compile
        assert compiles == name.endswith("compiled")
    hardware = dualtrain.load_recipe(everyone["dualtrain"].commands(heat)[-1][2]).hardware
    assert (hardware.compile, hardware.cache_dir) == ("auto", "kept")


@pytest.mark.slow
def test_a_run_past_its_deadline_is_ended_with_its_children(tmp_path, monkeypatch):
    (tmp_path / "slow.py").write_text(
        "import os, subprocess, time\n"
        "open('pid', 'w').write(str(subprocess.Popen(['sleep', '600'], start_new_session=True).pid))\n"
        "os.rename('pid', 'started'); time.sleep(600)"
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(time, "time", lambda: 100.0 * (tmp_path / "started").exists())
    with pytest.raises(OutOfTime):
        run(["slow"], tmp_path / "log.txt", "cache", 50)
    with suppress(psutil.NoSuchProcess):
        child = psutil.Process(int((tmp_path / "started").read_text()))
        psutil.wait_procs([child], 5)
        assert child.status() == psutil.STATUS_ZOMBIE


@pytest.mark.parametrize(
    ("deadline", "order", "said"),
    [
        (math.inf, "abcdcba", "Failed: d."),
        (45, "abcda", "Did not fit the budget: b (1 of 2 turns), c (1 of 2 turns)."),
        (15, "ab", "Did not fit the budget: a (1 of 2 turns), b (2 of 2 turns), c (2 of 2 turns), d (2 of 2 turns)."),
    ],
)
def test_the_time_goes_to_the_first_contestants_and_the_rest_are_named(monkeypatch, deadline, order, said):
    now, started = [0], []

    def measure(_, name, deadline):
        if now[0] >= deadline:
            raise OutOfTime
        started.append(name)
        if name == "d":
            raise Failed("broken")
        now[0] += 10
        if now[0] > deadline:
            raise OutOfTime
        return Result(1, 1, 10)

    monkeypatch.setattr(turns, "measure", measure)
    monkeypatch.setattr(time, "time", lambda: now[0])
    standings = turns.race(ON_A_GPU, {name: Contestant(lambda _, name=name: name) for name in "abcd"}, 2, deadline)
    assert "".join(started) == order and said in "\n".join(table(standings, None, 2))


def test_the_table_names_the_ways_in_the_plan(tmp_path):
    (tmp_path / "plan.json").write_text('{"stages": [{"compiled": true, "graphed": false, "autotuned": true}]}')
    standings = turns.Standings(
        {"dualtrain": [Result(speed, 1, 2, ways=speedups_taken(tmp_path)) for speed in (3, 9, 4)]}
    )
    _, limit, row, _ = table(standings, 10, 3)
    assert limit.startswith("| limit | | 10.0 |")
    assert row.startswith("| dualtrain (compiled, autotuned) | 3 | 4.0 (3.0 to 9.0) |")


def test_the_trials_reasons_are_told(tmp_path):
    ways = {
        "compile": {"taken": True, "seconds": 0.04, "fault": None},
        "cuda_graph": {"taken": False, "seconds": None, "fault": "it crashed"},
    }
    (tmp_path / "plan.json").write_text(json.dumps({"stages": [{"trial": {"plain_seconds": 0.08, "ways": ways}}]}))
    assert trial_verdicts(tmp_path) == (
        "In the trial a plain pass took 80.0 ms.",
        "It took compile: a pass took 40.0 ms.",
        "It dropped cuda_graph: it crashed.",
    )


def test_ratios_are_judged_against_the_fastest_rival_that_ran():
    results = at(dualtrain=180, eager=100, timm_compiled=90, notebook_compiled=120, timm=60)
    assert list(verdicts("b2-1024", ON_A_GPU, results, 900)) == [
        "dualtrain reaches 20% of the limit.",
        "Against the bare eager step (eager): 1.80 times, target 2, missed.",
        "Against the fastest compiled peer (notebook-compiled): 1.50 times, target 1.2, met, but without "
        "lightning-compiled.",
    ]
    (tight,) = verdicts("b2-1024", replace(ON_A_GPU, memory_bytes=4_700_000_000), results, None)
    assert tight == "Against timm's checkpointing (timm): 3.00 times, target 2, met."
    unraced, elsewhere = verdicts("resnet50-512", replace(ON_A_GPU, device="cpu"), at(dualtrain=1), None)
    assert "unmeasured, target 1.3" in unraced and "does not decide" in elsewhere

"""`make check-slurm`: launch/slurm.sbatch and `srun` on the real Slurm of release/slurm.sh, against one process."""

import os
import shutil
import subprocess
import sys
import time
from contextlib import suppress

import pytest

import dualtrain
from tests.support import faults, network  # noqa: F401  They register the models.
from tests.support.forks import ROOT, SEARCH_PATH
from tests.support.results import largest_difference, read_log, read_summary, read_table, read_weights
from tests.support.stage import wait_until
from tests.support.tiny import pack_tiny, tiny_recipe, write_recipe

FOLDS = {"data.validation": {"folds": 3, "fold": "all"}}
LONG = {"model.name": "faulty_net", "model.dropout": 0.2, "train.epochs": 50, "train.lr": 0.01}


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    assert "SLURM_CONF" in os.environ, "Run this with `make check-slurm`."
    return pack_tiny(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(autouse=True)
def _within_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    variables = {"PYTHONPATH": SEARCH_PATH, "PYTHON": ROOT / "tests/support/python.sh", "REAL_PYTHON": sys.executable}
    for name, value in (variables | {"ENTRY": faults.__name__}).items():
        monkeypatch.setenv(name, str(value))


def slurm(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    return done


def submit(*options, command):
    script = ROOT / "launch/slurm.sbatch"
    return slurm("sbatch", "--parsable", "--output=log-%a", *options, script, *command).stdout.strip()


def output():
    return subprocess.run("cat log-*", shell=True, capture_output=True, text=True).stdout


def finish(job, state="COMPLETED"):
    def states():
        return set(slurm("squeue", "--noheader", "--states=all", f"--jobs={job}", "--format=%T").stdout.split())

    while states() & {"PENDING", "RUNNING", "COMPLETING", "REQUEUED"}:
        time.sleep(0.5)
    assert states() == {state}, output()


def wait_for_step(run, step):
    def has_passed():
        with suppress(OSError, ValueError, IndexError):
            return read_log(run)[-1]["step"] >= step

    wait_until(has_passed, explain=output)


def test_two_tasks_give_one_processs_weights(shards):
    recipe = write_recipe("r.yaml", tiny_recipe(shards, "run"))
    said = slurm("srun", "-n2", sys.executable, "-m", faults.__name__, "train", recipe).stderr
    alone = dualtrain.train(recipe, {"run.dir": "alone"}).dir
    assert said.count("on 2 x cpu") == 1 and len(read_summary("run")["replica_checksums"]) == 2
    print("Largest difference:", difference := largest_difference(read_weights("run"), read_weights(alone)))
    assert difference < 1e-5


def test_an_array_of_two_finishes_three_folds(shards):
    recipe = write_recipe("r.yaml", tiny_recipe(shards, "run", FOLDS))
    finish(submit("--array=3,5", command=["train", recipe]))
    alone = dualtrain.train(recipe, {"run.dir": "alone"})
    assert "this trains fold-0; fold-2." in output() and "this trains fold-1." in output()
    assert read_table("run/predictions.csv") == read_table(alone.dir / "predictions.csv")
    assert read_summary("run")["metrics"] == alone.metrics


def test_a_job_that_is_signalled_and_requeued_ends_with_the_unbroken_runs_weights(shards, monkeypatch):
    recipe, two = write_recipe("r.yaml", tiny_recipe(shards, "run", LONG)), ["--ntasks-per-node=2"]
    finish(submit(*two, command=["train", recipe, "run.dir=unbroken"]))
    monkeypatch.setenv("FAULTS", '{"pause": 0.05}')
    job = submit(*two, command=["train", recipe])
    for step, name in ((5, "USR1"), (60, "HUP"), (120, "TERM")):
        wait_for_step("run", step)
        slurm("scancel", f"--signal={name}", f"{job}.0")
    finish(job)
    assert output().count("(signal), with a checkpoint") == output().count("Resuming after step") == 3
    assert largest_difference(read_weights("run"), read_weights("unbroken")) == 0
    assert read_log("run") == read_log("unbroken")


def test_a_cancelled_job_saves_and_is_not_requeued(shards):
    job = submit(command=["train", write_recipe("r.yaml", tiny_recipe(shards, "run", LONG | {"train.epochs": 50000}))])
    wait_for_step("run", 5)
    slurm("scancel", job)
    finish(job, "CANCELLED")
    assert read_summary("run")["stop_reason"] == "signal"


def test_the_jobs_time_limit_is_the_runs(shards):
    recipe = write_recipe("r.yaml", tiny_recipe(shards, "run", LONG | {"train.epochs": 50000}))
    started = time.monotonic()
    slurm("srun", "--time=1", sys.executable, "-m", faults.__name__, "train", recipe, "run.log_every=1000")
    assert read_summary("run")["stop_reason"] == "time_limit" and 40 < time.monotonic() - started < 62


def test_an_array_shares_out_a_sweep(shards):
    recipe = write_recipe("r.yaml", tiny_recipe(shards, "sweep"))
    finish(submit("--array=1-3", command=["sweep", recipe, "train.lr=0.1,0.01", "--seeds=2"]))
    dualtrain.sweep(recipe, {"train.lr": [0.1, 0.01]}, {"run.dir": "alone"}, seeds=2)
    assert output().count("Finished ") == 4 and read_table("sweep/sweep.csv") == read_table("alone/sweep.csv")


def test_an_array_packs_what_one_process_packs(shards):
    shutil.copytree(shards.parent, "source", ignore=shutil.ignore_patterns("shards"))
    finish(submit("--array=0-2", command=["pack", "source/labels.csv", "packed"]))
    runs = [dualtrain.train(tiny_recipe(each, name)).dir for each, name in (("packed", "run"), (shards, "alone"))]
    assert largest_difference(*map(read_weights, runs)) == 0

import json
import os
import re
import shlex
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

import dualtrain
from tests.support.layouts import ROOT, finish

AWKWARD = ["my recipe.yaml", 'run.dir=it\'s  "here" $HOME `id` \\ * & é', "--plugin", "a b.py", "x=[1, 2]\n"]
CREATE = ["--create", "--spot", "--create=--description=two words"]


class Cloud:
    def __init__(self, folder):
        self.folder = folder
        (folder / "bin").mkdir()
        (folder / "state").write_text("READY")
        for name, source in (("gcloud", "gcloud.py"), ("the python", "trainer.py")):
            program = shlex.join([sys.executable, "-S", str(Path(__file__).with_name(source))])
            (folder / "bin" / name).write_text(f'#!/bin/sh\nexec {program} "$@"\n')
            (folder / "bin" / name).chmod(0o755)

    def start(self, script, *arguments, **own):
        (self.folder / "script").write_text(json.dumps(script))
        variables = {"PATH": f"{self.folder}/bin:{os.environ['PATH']}", "CLOUD": str(self.folder)}
        variables |= {"PYTHON": str(self.folder / "bin/the python"), "DUALTRAIN_POLL_SECONDS": "0"}
        return subprocess.Popen(
            ["env", "--default-signal", ROOT / "launch/tpu.sh", *arguments],
            env=variables | own,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        )

    def run(self, script, *arguments, status=0):
        return finish(self.start(script, "--tpu", "pod", "recipe.yaml", *arguments), status, timeout=60).stdout

    def lines(self, name):
        path = self.folder / name
        return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []

    def changes(self):
        return [call[0] for call in self.lines("calls") if call[0] in ("create", "delete")]

    def starts(self):
        return [len(self.lines(f"starts-{worker}")) for worker in (0, 1)]

    def survivors(self):
        found = []
        for start in self.lines("starts-0") + self.lines("starts-1"):
            with suppress(psutil.NoSuchProcess):
                if "dualtrain" in (process := psutil.Process(start["pid"])).cmdline():
                    found.append(process)
        return found


@pytest.fixture
def cloud(tmp_path):
    cloud = Cloud(tmp_path)
    yield cloud
    survivors = cloud.survivors()
    for process in survivors:
        process.kill()
    assert not survivors


def expected(arguments):
    return ["-m", "dualtrain", "train", *arguments, "hardware.backend=xla"]


def test_on_one_vm_the_script_becomes_the_trainer(tmp_path):
    python = tmp_path / "the python"
    python.write_text('#!/bin/sh\nprintf "%s\\0" $$ "$@"\nexit 7\n')
    python.chmod(0o755)
    process = subprocess.Popen(
        [ROOT / "launch/tpu.sh", *AWKWARD], env=os.environ | {"PYTHON": str(python)}, stdout=subprocess.PIPE, text=True
    )
    assert finish(process, 7).stdout.split("\0")[:-1] == [str(process.pid), *expected(AWKWARD)]


def test_a_dry_run_on_one_vm_prints_the_command(cloud):
    printed = finish(cloud.start([], *AWKWARD, "--dry-run")).stdout
    assert shlex.split(printed) == [str(cloud.folder / "bin/the python"), *expected(AWKWARD)]


def test_a_dry_run_on_a_pod_calls_nothing_and_prints_commands_that_work(cloud):
    printed = finish(cloud.start([[0, 0]], "--dry-run", "--tpu", "pod", *CREATE, *AWKWARD)).stdout
    assert cloud.lines("calls") == []
    variables = {"PATH": f"{cloud.folder}/bin:{os.environ['PATH']}", "CLOUD": str(cloud.folder)}
    subprocess.run(["bash", "-ec", printed], env=variables, check=True, timeout=60)
    assert cloud.changes() == ["delete", "create"]
    assert cloud.lines("starts-1")[0]["arguments"] == expected(AWKWARD)


def test_every_worker_gets_the_files_the_set_up_and_the_same_words(cloud):
    (cloud.folder / "my data.txt").touch()
    options = ["--tpu=pod", "--zone", "z", "--project=p", "--copy", cloud.folder / "my data.txt", "--dir", "my work"]
    setup = "mkdir 'my work' && mv 'my data.txt' 'my work'"
    output = finish(cloud.start([[0, 0]], *options, "--setup", setup, *AWKWARD), timeout=60).stdout
    for worker in (0, 1):
        (start,) = cloud.lines(f"starts-{worker}")
        assert (start["arguments"], start["files"]) == (expected(AWKWARD), ["my data.txt"])
        assert f"Worker {worker} ends with 0." in output
    for call in cloud.lines("calls"):
        assert {"--zone=z", "--project=p"} <= set(call)
        assert call[0] == "describe" or "--worker=all" in call


def test_a_preempted_tpu_is_replaced_and_set_up_again_although_the_trainer_exited_with_0(cloud):
    for refusal in (1, 2):
        (cloud.folder / f"full-{refusal}").touch()
    cloud.run([["preempted", 0], [0, 0]], *CREATE, "--setup", "touch installed")
    assert cloud.changes() == ["delete", "create", "create", "create"]
    assert ["create", "pod", "--spot", "--description=two words", "--quiet"] in cloud.lines("calls")
    assert "installed" in cloud.lines("starts-1")[1]["files"]


def test_a_missing_tpu_is_created(cloud):
    (cloud.folder / "state").unlink()
    cloud.run([[0, 0]], *CREATE)
    assert (cloud.changes(), cloud.starts()) == (["create"], [1, 1])


def test_a_repair_is_waited_for(cloud):
    cloud.run([["repaired", "hang"], [0, 0]])
    assert (cloud.changes(), cloud.starts()) == ([], [2, 2])


def test_trainers_that_outlive_an_outage_are_stopped_before_the_restart(cloud):
    (cloud.folder / "outage").touch()
    cloud.run([["disconnected", "disconnected"], [0, 0]])
    assert (cloud.starts(), cloud.survivors()) == ([2, 2], [])


def test_a_broken_connection_restarts_all_workers_and_never_doubles_one(cloud):
    cloud.run([["train", "disconnected"], [0, 0]])
    assert cloud.starts() == [2, 2]


@pytest.mark.parametrize(
    ("script", "arguments", "status", "message"),
    [
        ([1, "hang"], CREATE, 1, "Worker 0 ends with 1."),
        (["hang", 2], CREATE, 2, "Worker 1 ends with 2."),
        (["signalled", 0], CREATE, 0, "Stopped at step 3"),
        (["deleted", 0], CREATE, 1, "pod does not exist"),
        (["preempted", 0], [], 1, "let --create do so"),
        (["preempted", 0], [*CREATE, "--restarts", "0"], 1, "used up"),
    ],
)
def test_what_is_not_restarted(cloud, script, arguments, status, message):
    assert message in cloud.run([script], *arguments, status=status)
    assert (cloud.changes(), cloud.starts()) == ([], [1, 1])


@pytest.mark.parametrize(
    ("state", "arguments", "status", "message"),
    [
        ("STOPPED", CREATE, 1, "is stopped"),
        ("offline", CREATE, 1, "problem connecting"),
        ("CREATING", ["--wait", "0"], 1, "not ready within 0 minutes"),
        ("READY", ["--setup", "echo broken; exit 3"], 3, "broken"),
        ("READY", ["--dir", "nowhere"], 2, "nowhere"),
        ("READY", ["--restarts", "many"], 2, "whole number"),
        ("READY", ["--copy", "nothing"], 2, "does not exist"),
        ("READY", ["--zone"], 2, "needs a value"),
    ],
)
def test_what_keeps_training_from_starting(cloud, state, arguments, status, message):
    (cloud.folder / "state").write_text(state)
    assert message in cloud.run([], *arguments, status=status)
    assert (cloud.changes(), cloud.starts()) == ([], [0, 0])


@pytest.mark.parametrize(
    ("version", "setup", "python", "refusal"),
    [
        ("v2-alpha-tpuv5-lite", "pip install 'd.whl[gcs,tpu]'", "", "has Python 3.10"),
        ("tpu-vm-base", "true", "python3", "has Python 3.8"),
        ("v2-alpha-tpuv5-lite", "env/bin/pip install 'd.whl[tpu]'", "env/bin/python", None),
        ("tpu-ubuntu2204-base", "pip install d.whl 'torch-xla[tpu]==2.8.*'", "", None),
    ],
)
def test_a_python_that_is_too_old_is_refused_before_any_call(cloud, version, setup, python, refusal):
    options = ["--tpu=pod", f"--create=--version={version}", "--setup", setup, *([] if refusal else ["--dry-run"])]
    said = finish(cloud.start([], *options, "recipe.yaml", PYTHON=python), 2 if refusal else 0).stdout
    assert (refusal or "tpu-vm create") in said and cloud.lines("calls") == []


@pytest.mark.parametrize("folder", ["runs/mine", "gs://bucket/run"])
def test_a_spot_tpu_with_a_run_folder_on_its_own_disk_draws_a_warning(cloud, folder):
    said = finish(cloud.start([], "--tpu=pod", *CREATE, "--dry-run", "recipe.yaml", f"run.dir={folder}")).stdout
    assert ("again from step 0" in said) == (folder == "runs/mine")


@pytest.mark.parametrize(
    ("agent", "cores", "refused"),
    [
        ("echo 256 SHA256:other", 16, True),
        ("echo 256 SHA256:own", 16, False),
        ("exit 2", 16, False),
        ("echo 1", 8, False),
    ],
)
def test_an_agent_without_gclouds_key_is_refused_before_a_pod_is_created(cloud, agent, cores, refused):
    for name, body in (("ssh-add", agent), ("ssh-keygen", "echo 256 SHA256:own me")):
        (cloud.folder / "bin" / name).write_text(f"#!/bin/sh\n{body}\n")
        (cloud.folder / "bin" / name).chmod(0o755)
    (cloud.folder / "state").rename(key := cloud.folder / "key")
    options = f"--create=--accelerator-type=v5litepod-{cores}", f"--ssh-key-file={key}"
    said = cloud.run([[0, 0]], *options, status=2 if refused else 0)
    assert (f"ssh-add {key}" in said, cloud.changes()) == (refused, [] if refused else ["create"])


def test_connections_take_the_users_flags_first_and_notice_silence(cloud):
    cloud.run([[0, 0]], "--internal-ip", "--ssh-flag=-4", "--scp-flag", "-C", "--copy", cloud.folder / "state")
    calls = {call[0]: [word for word in call if "-flag" in word or "-ip" in word] for call in cloud.lines("calls")}
    assert calls["describe"] == []
    for tool, own in (("ssh", "-4"), ("scp", "-C")):
        flags = [f"--{tool}-flag={flag}" for flag in (own, "-oServerAliveInterval=30", "-oServerAliveCountMax=4")]
        assert calls[tool] == ["--internal-ip", *flags]


def test_a_pod_option_without_a_pod_is_refused(cloud):
    assert "--zone needs --tpu" in finish(cloud.start([], "--zone", "z", "recipe.yaml"), 2).stdout


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_lets_every_worker_save_and_restarts_nothing(cloud, number):
    process = cloud.start([["train", "train"]], "--tpu", "pod", "recipe.yaml", *CREATE)
    while cloud.starts() != [1, 1] and process.poll() is None:
        time.sleep(0.02)
    os.killpg(process.pid, number)
    assert finish(process, timeout=60).stdout.count("Stopped at step 3") == 2
    assert sorted(path.name for path in cloud.folder.glob("saved-*")) == ["saved-0-0", "saved-0-1"]


def test_the_tpu_script_knows_the_words_of_a_stop_by_signal(recipe, monkeypatch, capfd):
    """They are how it tells a preemption from the end of a run."""
    (pattern,) = re.findall(r"^ *(\*'Stopped.*\*)\) touch", (ROOT / "launch/tpu.sh").read_text(), re.MULTILINE)

    def recognised(overrides=()):
        dualtrain.train(recipe, overrides)
        script = f'case "$1" in {pattern}) exit 0;; esac; exit 1'
        lines = capfd.readouterr().err.splitlines()
        return any(subprocess.run(["bash", "-c", script, "-", line]).returncode == 0 for line in lines)

    assert not recognised(["run.stop_at_step=1"])
    monkeypatch.setattr("dualtrain.backends.eager.backend.EagerBackend.interrupted", lambda self: True)
    assert recognised()

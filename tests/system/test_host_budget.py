import os

import psutil
import pytest

from dualtrain.errors import UserError
from dualtrain.recipe.schema import Hardware
from dualtrain.system import cgroups, host_watch
from dualtrain.system import host_budget as host
from dualtrain.system.cgroups import Cgroups

MIB = 2**20
V1_UNLIMITED = "9223372036854771712\n"
MACHINES = {
    "version 2, limited by a parent": (
        "0::/user.slice/job\n",
        {
            "user.slice/job/memory.max": "max\n",
            "user.slice/job/cpu.max": "max 100000\n",
            "user.slice/memory.max": "1000\n",
            "user.slice/memory.stat": "anon 950\nfile 30\nshmem 40\n",
            "user.slice/cpu.max": "250000 100000\n",
        },
    ),
    "version 2, in a container's namespace": (
        "0::/\n",
        {"memory.max": "1000\n", "memory.stat": "anon 990\nfile 10\n", "cpu.max": "300000 100000\n"},
    ),
    "version 1, with the container's group as the root": (
        "5:cpu,cpuacct:/docker/abc\n4:memory:/docker/abc\n1:name=systemd:/docker/abc\n0::/\n",
        {
            "memory/memory.limit_in_bytes": "1000\n",
            "memory/memory.stat": "rss 1\ntotal_cache 10\ntotal_rss 900\ntotal_shmem 90\n",
            "cpu,cpuacct/cpu.cfs_quota_us": "201000\n",
            "cpu,cpuacct/cpu.cfs_period_us": "100000\n",
        },
    ),
}


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Sets up a machine of 64 cores with the given cgroup files."""

    def set_up(membership, files):
        for name, text in {"membership": membership, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        for module in (cgroups, host, host_watch):
            monkeypatch.setattr(module, "Cgroups", lambda: Cgroups(tmp_path / "membership", tmp_path))
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))

    return set_up


@pytest.mark.parametrize("kind", MACHINES)
def test_the_cgroup_sets_the_budget_the_cores_and_the_pressure(machine, kind):
    machine(*MACHINES[kind])
    assert host.host_budget_bytes(Hardware()) == 1000
    assert host.usable_cores() == 3
    assert host_watch.machine_pressure() == 0.99


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("", {}),
        ("0::/\n", {"memory.max": "max\n", "cpu.max": "max 100000\n"}),
        (
            "4:memory:/\n1:cpu:/\n",
            {
                "memory/memory.limit_in_bytes": V1_UNLIMITED,
                "cpu/cpu.cfs_quota_us": "-1\n",
                "cpu/cpu.cfs_period_us": "1",
            },
        ),
    ],
)
def test_without_a_limit_the_machine_is_the_budget(machine, membership, files):
    machine(membership, files)
    assert host.host_budget_bytes(Hardware()) == psutil.virtual_memory().total
    assert host.usable_cores() == 64
    assert 0 < host_watch.machine_pressure() < 1


def plan(budget_mib, replicas, **hardware):
    """Micro-batches of 32 MiB, with 1,000 MiB already taken."""
    sizes = {"micro_batch": 8, "accumulation": 8, "image_bytes": 4 * MIB, "taken_bytes": 1000 * MIB}
    return host.plan_loader(Hardware(host_memory=f"{budget_mib}MiB", **hardware), replicas=replicas, **sizes)


@pytest.mark.parametrize("replicas", [1, 8])
@pytest.mark.parametrize("budget_mib", [2500, 4000, 8000, 64000])
def test_the_loaders_of_all_replicas_fit_the_budget_and_the_cores(machine, replicas, budget_mib):
    machine("", {})
    chosen = plan(budget_mib, replicas)
    batches_mib = replicas * (chosen.prefetch + 2) * 32
    assert batches_mib * MIB <= chosen.host_bytes <= (0.95 * budget_mib - 1000) * MIB
    assert 1 <= chosen.workers <= 64 // replicas and chosen.prefetch >= 1


def test_prefetch_shrinks_with_the_budget_and_with_more_replicas(machine):
    machine("", {})
    assert plan(2500, 8).prefetch < plan(6000, 8).prefetch < plan(6000, 1).prefetch == 8
    assert plan(2500, 8, workers=2).workers == 2


def test_a_budget_that_the_replicas_cannot_meet_is_refused_with_the_key(machine):
    machine("", {})
    plan(1500, 1)
    with pytest.raises(UserError, match=r"8 replica.*hardware\.host_memory"):
        plan(1500, 8)


def test_the_watch_counts_pages_again_only_when_memory_moves_time_passes_or_the_limit_is_near(monkeypatch):
    state = {"rss": 1000, "pss": 500, "now": 100.0}
    monkeypatch.setattr(host_watch, "_mapped_bytes", lambda _: state["rss"])
    monkeypatch.setattr(host_watch, "resident_bytes", lambda _: state["pss"])
    monkeypatch.setattr(host_watch, "machine_pressure", lambda: 0)
    monkeypatch.setattr(host_watch.time, "time", lambda: state["now"])
    watch, seen = host_watch.HostWatch([1], 1000), []
    for change in ({}, {"rss": 1005, "pss": 505}, {"rss": 1020, "pss": 520}, {"pss": 830, "now": 120.0}, {"pss": 850}):
        state |= change
        watch.sample()
        seen.append(watch.peak_bytes)
    assert seen == [500, 500, 520, 830, 850]

"""What Slurm tells a process: its rank among the tasks of `srun`, its share of a job array, and the job's end."""

import os
import re
import subprocess
import time
from dataclasses import dataclass

from dualtrain.console import warn
from dualtrain.errors import UserError, one_line

_PORTS = range(20000, 32000)
"""Below those that Linux hands out by itself."""
_PORTS_PER_JOB = 7
_SQUEUE_SECONDS = 30


def rank_variables() -> dict[str, str]:
    """The variables that torchrun would set, for one of several tasks of `srun`. Otherwise there are none.

    A batch script has SLURM_NTASKS but runs once, and so does the shell of `srun --pty`.
    """
    given = os.environ
    if int(given.get("SLURM_STEP_NUM_TASKS", 1)) == 1 or "SLURM_PTY_PORT" in given:
        return {}
    per_node = _tasks_per_node(given["SLURM_STEP_TASKS_PER_NODE"])
    host = "127.0.0.1" if len(per_node) == 1 else _first_host(given["SLURM_STEP_NODELIST"])
    port = _PORTS[(int(given["SLURM_JOB_ID"]) * _PORTS_PER_JOB + int(given["SLURM_STEP_ID"])) % len(_PORTS)]
    return {
        "RANK": given["SLURM_PROCID"],
        "WORLD_SIZE": given["SLURM_STEP_NUM_TASKS"],
        "LOCAL_RANK": given["SLURM_LOCALID"],
        "LOCAL_WORLD_SIZE": str(per_node[int(given["SLURM_NODEID"])]),
        "MASTER_ADDR": given.get("MASTER_ADDR", host),
        "MASTER_PORT": given.get("MASTER_PORT", str(port)),
        "OMP_NUM_THREADS": given.get("OMP_NUM_THREADS", given.get("SLURM_CPUS_PER_TASK", "1")),
    }


def _tasks_per_node(text: str) -> list[int]:
    """`2(x3),1` is [2, 2, 2, 1]."""
    return [int(tasks) for tasks, nodes in re.findall(r"(\d+)(?:\(x(\d+)\))?", text) for _ in range(int(nodes or 1))]


def _first_host(hosts: str) -> str:
    """Of `gpu[07-09,12],fat1` it is gpu07. A container has no `scontrol` to ask."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", hosts).split(",")[0]


def gpus_of_the_step() -> int:
    """On this node. With --gpus-per-task, each task sees only its own."""
    return int(os.environ.get("SLURM_GPUS_ON_NODE", 0)) if "SLURM_STEP_ID" in os.environ else 0


@dataclass(frozen=True)
class ArrayTask:
    """One of the tasks of a job array. Outside an array, a process is the only one.

    A task's share follows from its number alone. So it needs no locks that hold across nodes, and keeps its share
    when it is requeued.
    """

    position: int = 0
    count: int = 1

    @classmethod
    def here(cls) -> "ArrayTask":
        if "SLURM_ARRAY_TASK_ID" not in os.environ:
            return cls()
        own, first, last, count = map(_array_number, ("ID", "MIN", "MAX", "COUNT"))
        if count == 1:
            return cls()
        step, uneven = divmod(last - first, count - 1)  # SLURM_ARRAY_TASK_STEP is 1 for a list such as 3,5.
        if uneven or (own - first) % step:
            raise UserError(
                f"The {count} tasks of this job array, from {first} to {last}, are not evenly spaced, so they can't "
                f"share out the work. Use --array=1-{count}. What has finished is not done again."
            )
        return cls((own - first) // step, count)

    def owns(self, number: int) -> bool:
        """Whether the piece of work with this number is this task's."""
        return number % self.count == self.position


def _array_number(key: str) -> int:
    name = f"SLURM_ARRAY_TASK_{key}"
    if not (text := os.environ.get(name, "")).isdecimal():
        raise UserError(
            f"SLURM_ARRAY_TASK_ID is set, but {name} is {repr(text) if text else 'missing'}, so this task's share is "
            "unknown. Pass on all of Slurm's SLURM_ARRAY_* variables, or unset SLURM_ARRAY_TASK_ID to do all the work."
        )
    return int(text)


def job_end() -> float | None:
    """The `time.time()` at which Slurm ends this job. None outside a job, and for one without a limit."""
    given = os.environ
    if "SLURM_JOB_END_TIME" in given:  # From Slurm 23.02.
        return float(given["SLURM_JOB_END_TIME"])
    if "SLURM_JOB_ID" not in given:
        return None
    job = given["SLURM_JOB_ID"]
    if {"SLURM_ARRAY_JOB_ID", "SLURM_ARRAY_TASK_ID"} <= given.keys():  # One task's job id is also the array's.
        job = f"{given['SLURM_ARRAY_JOB_ID']}_{given['SLURM_ARRAY_TASK_ID']}"
    asked, command = time.time(), ["squeue", "--noheader", f"--jobs={job}", "--format=%L"]
    try:
        left = subprocess.run(command, capture_output=True, text=True, check=True, timeout=_SQUEUE_SECONDS).stdout
    except (OSError, subprocess.SubprocessError) as error:
        warn(
            f"The time limit of Slurm's job {job} is unknown ({one_line(error)}). Set run.time_limit to stop before it."
        )
        return None
    if len(left.split()) > 1:
        warn(f"Slurm's job {job} is a whole array, so its time limit is unknown. Set run.time_limit to stop before it.")
        return None
    if not (match := re.fullmatch(r"(?:(\d+)-)?(?:(\d+):)?(\d+):(\d+)", left.strip())):
        return None  # UNLIMITED
    days, hours, minutes, seconds = (int(number or 0) for number in match.groups())
    return asked + ((days * 24 + hours) * 60 + minutes) * 60 + seconds

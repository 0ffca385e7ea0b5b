"""The variables that Slurm gives the tasks of a job array."""

import pytest


def array_variables(own, ids):
    values = {"ID": own, "MIN": min(ids), "MAX": max(ids), "COUNT": len(ids)}
    return {f"SLURM_ARRAY_TASK_{name}": str(value) for name, value in values.items()}


def as_task(own, count, work):
    """Do the work as one task of --array=1-COUNT."""
    with pytest.MonkeyPatch.context() as patch:
        for name, value in array_variables(own, range(1, count + 1)).items():
            patch.setenv(name, value)
        return work()

"""A thread of gloo's that frees a tensor while the interpreter ends aborts the process, so none may be left by then."""

import json

import pytest
import torch

from tests.support import layouts
from tests.support.tiny import write_recipe


@pytest.mark.slow
@pytest.mark.skipif(torch.__version__ < "2.9", reason="this torch does not name gloo's threads, so none is seen")
@pytest.mark.parametrize(("command", "replicas"), [("replicate", 2), ("train", 4)])
def test_no_thread_of_a_process_group_outlives_the_program(recipe, tmp_path, command, replicas):
    """The ranks start afresh, since forked ones freeze no garbage and import in another order."""
    arguments = command, write_recipe(tmp_path / "recipe.yaml", recipe), "train.norm_batch=8"  # In two subgroups.
    variables = {"THREADS": str(tmp_path / "threads")}
    layouts.run("torchrun", *arguments, entry="tests.support.leaving", replicas=replicas, env=variables)
    for rank in range(replicas):
        after_training, at_the_end = json.loads((tmp_path / f"threads.{rank}").read_text())
        assert after_training > 0 and at_the_end == 0

"""A thread of gloo's that frees a tensor while the interpreter ends aborts the process, so none may be left by then."""

import json

import pytest

from tests.support import layouts
from tests.support.tiny import write_recipe


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "command", "replicas"),
    [("torchrun", "replicate", 2), ("ranks", "train", 4)],  # The first depends on the order of its imports.
)
def test_no_thread_of_a_process_group_outlives_the_program(recipe, tmp_path, layout, command, replicas):
    arguments = command, write_recipe(tmp_path / "recipe.yaml", recipe), "train.norm_batch=8"  # In two subgroups.
    variables = {"THREADS": str(tmp_path / "threads")}
    layouts.run(layout, *arguments, entry="tests.support.leaving", replicas=replicas, env=variables)
    for rank in range(replicas):
        after_training, at_the_end = json.loads((tmp_path / f"threads.{rank}").read_text())
        assert after_training > 0 and at_the_end == 0

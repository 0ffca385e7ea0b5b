"""What it means for a run to have lost nothing."""

from safetensors.torch import load_file

from tests.support.results import largest_difference, read_log, read_weights
from tests.support.stage import checkpoint_steps


def read_checkpoint(run, step):
    return load_file(run / "checkpoints" / f"step-{step:08d}.safetensors")


def assert_identical(run, unbroken):
    assert largest_difference(read_weights(run), read_weights(unbroken)) == 0
    for name in ("metrics.jsonl", "predictions.csv"):
        assert (run / name).read_text() == (unbroken / name).read_text()


def assert_resumable(stage, capsys):
    """One process takes the folder two steps past its newest checkpoint, to where an unbroken run gets."""
    newest = checkpoint_steps(stage.run)[-1]
    capsys.readouterr()
    result = stage.train_here({"run.stop_at_step": newest + 2})
    assert (result.status, result.step) == ("stopped", newest + 2)
    assert newest == 0 or f"Resuming after step {newest}." in capsys.readouterr().err
    assert [row["step"] for row in read_log(stage.run)] == list(range(1, newest + 3))
    unbroken = stage.train_here({"run.stop_at_step": newest + 2, "run.dir": stage.folder / "unbroken"}).dir
    assert largest_difference(read_checkpoint(stage.run, newest + 2), read_checkpoint(unbroken, newest + 2)) < 1e-4

import os
import pickle

import pytest

import dualtrain


class MakesFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_a_pickle_in_place_of_a_checkpoint_is_not_run(recipe, tmp_path):
    stopped = dualtrain.train(recipe, {"run.stop_at_step": 2})
    for path in (stopped.dir / "checkpoints").iterdir():
        path.write_bytes(pickle.dumps(MakesFolder(tmp_path / "made")))
    with pytest.raises(dualtrain.UserError, match="checkpoint"):
        dualtrain.train(recipe)
    assert not (tmp_path / "made").exists()

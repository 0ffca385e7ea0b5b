"""An entry module whose verdict is to compile, and whose rank 1 has no compiler."""

from dataclasses import replace

from dualtrain.backends.eager.backend import EagerBackend
from dualtrain.training.trial.deciding import Trial
from tests.support.entry import main


def _fail(*_):
    raise RuntimeError("Failed to find C compiler")


if __name__ == "__main__":
    Trial.decide = lambda self, phase_model, plan, *_: replace(plan, compiled=True, trial={"ways": {}})
    EagerBackend.compile = lambda self, function, **_: _fail if self.rank == 1 else function
    main()

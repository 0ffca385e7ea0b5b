"""As an entry module, a child of dualtrain's own launcher. `fork_child` stands in for its `start_child`."""

import os
import sys

from dualtrain.backends.processes.launcher import serve
from tests.support.forks import Fork


def fork_child(mailbox, rank, variables, stdout, stderr):
    return Fork(__name__, mailbox, rank, stdout=stdout.name, stderr=stderr.name, env=variables)


if __name__ == "__main__":
    serve(*sys.argv[1:], str(os.getppid()))

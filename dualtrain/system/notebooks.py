"""Whether this process is a notebook's kernel."""

import sys


def in_notebook() -> bool:
    """Importing ipykernel, as test runners and editors do, doesn't make it one."""
    kernels = sys.modules.get("ipykernel.kernelbase")
    return kernels is not None and kernels.Kernel.initialized()

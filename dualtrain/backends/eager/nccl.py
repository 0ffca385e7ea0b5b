"""What NCCL must be told before ranks join."""

import os


def prepare_nccl() -> None:
    """RTX 40 cards on an old driver offer peer-to-peer copies that don't work, and accelerate then refuses to start.

    Its own launcher sets these variables. torchrun and a plain `train` don't.
    """
    from accelerate.utils import check_cuda_p2p_ib_support

    if not check_cuda_p2p_ib_support():
        os.environ.setdefault("NCCL_P2P_DISABLE", "1")
        os.environ.setdefault("NCCL_IB_DISABLE", "1")

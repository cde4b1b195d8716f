import os
import sys
from pathlib import Path

import pytest
from helpers.support import python


def printed_by(ranks, backend):
    launcher = (
        "-m torch.distributed.run --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1"
    )
    tests = Path(__file__).parent
    environment = {
        f"{backend.upper()}_SOCKET_IFNAME": "lo",
        "PYTHONPATH": os.pathsep.join([str(tests), *sys.path]),
    }
    script = tests / "helpers/ranks.py"
    return python(*launcher.split(), f"--nproc-per-node={ranks}", script, backend, **environment)


@pytest.mark.slow
def test_two_ranks_that_choose_differently_train_together():
    printed = printed_by(2, "gloo")
    for name in ("ddp", "fsdp2", "tensor_parallel", "merged products"):
        assert printed.count(f"{name} passed") == 2


@pytest.mark.gpu
@pytest.mark.slow
def test_one_rank_trains_over_nccl():
    """NCCL does not let two ranks share a GPU."""
    printed = printed_by(1, "nccl")
    for name in ("ddp", "fsdp2", "merged products"):
        assert f"{name} passed" in printed

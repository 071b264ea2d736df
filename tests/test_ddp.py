import os
import socket
import sys

import pytest
import torch
from processes import ROOT, TARGET, run


def train(ranks, folder):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    torchrun = [
        "-m",
        "torch.distributed.run",
        f"--nproc-per-node={ranks}",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
    ]
    paths = [str(ROOT / "examples"), os.environ.get("PYTHONPATH")]
    environment = {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": os.pathsep.join(filter(None, paths))}
    run(sys.executable, *torchrun, ROOT / "tests/ddp_worker.py", folder, env=environment, timeout=300)
    return [torch.load(folder / f"{rank}-of-{ranks}.pt") for rank in range(ranks)]


@pytest.mark.skipif(TARGET != "host", reason="gloo trains on CPU tensors")
def test_two_ranks_agree_with_one_on_the_same_batch(tmp_path):
    (alone,), (first, second) = train(1, tmp_path), train(2, tmp_path)
    assert torch.equal(first, second)
    # Each rank rounds its own share of the experts' gradients to bf16.
    assert (first - alone).norm() < 1e-2 * alone.norm()

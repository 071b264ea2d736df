import pytest
import torch
from processes import ROOT, TARGET, torchrun


def train(ranks, folder):
    torchrun(ranks, ROOT / "tests/ddp_worker.py", folder, path=[ROOT / "examples"])
    return [torch.load(folder / f"{rank}-of-{ranks}.pt") for rank in range(ranks)]


@pytest.mark.skipif(TARGET != "host", reason="gloo trains on CPU tensors")
def test_two_ranks_agree_with_one_on_the_same_batch(tmp_path):
    (alone,), (first, second) = train(1, tmp_path), train(2, tmp_path)
    assert torch.equal(first, second)
    # Each rank rounds its own share of the experts' gradients to bf16.
    assert (first - alone).norm() < 1e-2 * alone.norm()

import pytest
from processes import ROOT, TARGET, torchrun


@pytest.mark.skipif(TARGET != "host", reason="gloo works on CPU tensors")
def test_the_losses_over_a_sharded_vocabulary():
    output = torchrun(2, ROOT / "tests/sharded_loss_worker.py").stdout
    for line in ("two ranks match one", "they compile", "bad shares are refused"):
        assert output.count(line) == 2

import pytest
from processes import ROOT, TARGET, torchrun
from verl_paths import lay_out_verl


@pytest.mark.skipif(TARGET != "host", reason="gloo works on CPU tensors")
def test_the_losses_over_a_sharded_vocabulary(tmp_path):
    output = torchrun(2, ROOT / "tests/sharded_loss_worker.py", lay_out_verl(tmp_path)).stdout
    lines = ["two ranks match one", "so do the log-probabilities and divergences", "verl's calls work"]
    for line in [*lines, "they compile", "bad shares are refused"]:
        assert output.count(line) == 2

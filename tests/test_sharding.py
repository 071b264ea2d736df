import pytest
from processes import ROOT, TARGET, torchrun


@pytest.mark.skipif(TARGET != "host", reason="gloo works on CPU tensors")
def test_the_row_wise_operators_take_dtensors_and_a_patched_model_runs_under_sequence_parallelism():
    output = torchrun(2, ROOT / "tests/sharding_worker.py").stdout
    for name in (
        "rms_norm",
        "rms_norm_gated",
        "clipped_swiglu",
        "moe_topk_softmax",
        "inplace_rope",
        "fused_cross_entropy",
    ):
        assert f"{name} takes DTensors" in output
    assert output.count("the model runs under sequence parallelism") == 2

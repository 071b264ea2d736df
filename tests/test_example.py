import importlib
import re
import sys

import pytest
from processes import ROOT, run
from qwen import counting

EXAMPLE = ROOT / "examples/train_qwen3_next.py"
CUBE = {
    "delta_rule_chunks_backward",
    "flash_attn_backward",
    "moe_experts_backward",
    "linear_cross_entropy_forward",
}
DECODING = {
    "causal_conv1d_update_kernel",
    "fused_recurrent_gated_delta_rule_kernel",
    "moe_w13_kernel",
    "moe_w2_reduce_kernel",
}


@pytest.fixture
def example(monkeypatch):
    """Runs it in this process, which has imported transformers already. Returns the kernels that ran."""
    monkeypatch.syspath_prepend(EXAMPLE.parent)
    monkeypatch.setenv("MINDSPEED_OPS_STRICT", "1")

    def call(*arguments):
        monkeypatch.setattr(sys, "argv", [EXAMPLE.name, *map(str, arguments)])
        with counting() as kernels:
            importlib.import_module(EXAMPLE.stem).main()
        return set(kernels)

    return call


def numbers(pattern, output):
    return map(float, re.search(pattern, output).groups())


def test_it_trains_and_generates_as_the_unpatched_model_does():
    output = run(sys.executable, EXAMPLE, "--steps", 20, "--batch-size", 4, "--length", 64, "--generate", 12).stdout
    first, last, gap, mean = numbers(r"loss (\S+) -> (\S+), never more than (\S+) .* (\S+) on average", output)
    assert last < first - 1.5
    # Rounding tips some choices of expert, and training amplifies that.
    assert gap < 0.15
    assert mean < 0.02
    assert re.search(r"median step \d+ ms, unpatched \d+ ms", output)
    median, worst = numbers(r"relative error (\S+) at the median step, (\S+) at the worst; .* of 12 steps", output)
    assert 0 < median <= worst < 1e-2


@pytest.mark.filterwarnings("ignore:.* runs its PyTorch reference")
@pytest.mark.parametrize(
    ("flags", "cube", "tolerance"), [([], CUBE, 1e-2), (["--bf16"], CUBE, 0.1), (["--fp32"], set(), 1e-4)]
)
def test_each_precision_on_a_named_file(example, capsys, tmp_path, flags, cube, tolerance):
    text = tmp_path / "my notes; v2.txt"
    text.write_bytes("naïve 文本\r\n".encode("utf-16") * 10)
    kernels = example(text, "--steps", 2, "--batch-size", 1, "--length", 32, "--generate", 3, *flags)
    assert kernels & (CUBE | DECODING) == cube | DECODING
    output = capsys.readouterr().out
    assert "220 bytes of text" in output
    assert max(numbers(r"never more than (\S+) (?s:.*) (\S+) at the median step", output)) < tolerance


@pytest.mark.parametrize(("content", "message"), [(None, "No such file"), (b"", "the 0 bytes of the text, got 128")])
def test_an_unusable_file(example, capsys, tmp_path, content, message):
    if content is not None:
        (tmp_path / "text").write_bytes(content)
    with pytest.raises(SystemExit, match="2"):
        example(tmp_path / "text")
    assert message in capsys.readouterr().err

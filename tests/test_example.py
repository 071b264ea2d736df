import re
import sys

import pytest
from processes import ROOT, run

EXAMPLE = ROOT / "examples/train_qwen3_next.py"


def test_the_loss_falls_and_tracks_the_unpatched_model():
    output = run(sys.executable, EXAMPLE, "--steps", 20, "--batch-size", 4, "--length", 64).stdout
    first, last, gap = map(float, re.search(r"loss (\S+) -> (\S+), never more than (\S+) ", output).groups())
    assert last < first - 1.5
    assert gap < 0.01
    assert re.search(r"median step \d+ ms, unpatched \d+ ms", output)


def test_a_named_file_under_autocast(tmp_path):
    text = tmp_path / "my notes; v2.txt"
    text.write_bytes("naïve 文本\r\n".encode("utf-16") * 10)
    output = run(sys.executable, EXAMPLE, text.name, "--steps", 2, "--length", 32, "--bf16", cwd=tmp_path).stdout
    assert "220 bytes of text" in output


@pytest.mark.parametrize(("content", "message"), [(None, "No such file"), (b"", "the 0 bytes of the text, got 128")])
def test_an_unusable_file(tmp_path, content, message):
    if content is not None:
        (tmp_path / "text").write_bytes(content)
    assert message in run(sys.executable, EXAMPLE, tmp_path / "text", status=2).stderr

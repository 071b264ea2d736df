"""examples/fine_tune.py, and the pretrained model that it defaults to."""

import importlib.metadata
import re
import sys

import pytest
import torch
import transformers
from harness import DEVICE
from packaging.requirements import Requirement
from processes import ROOT, TARGET, torchrun
from qwen import assert_near, counting
from small_checkpoint import WORDS, save_checkpoint

from mindspeed_ops import patch_transformers

EXAMPLE = ROOT / "examples/fine_tune.py"


@pytest.fixture
def arguments(tmp_path):
    pytest.importorskip("accelerate")
    save_checkpoint(tmp_path / "model")
    (tmp_path / "my text.txt").write_text(" ".join(WORDS * 20))
    return [tmp_path / "my text.txt", "--model", tmp_path / "model", "--length", 24, "--learning-rate", 0.01]


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLE.parent)

    def call(*arguments):
        monkeypatch.setattr(sys, "argv", [EXAMPLE.name, *map(str, arguments)])
        importlib.import_module(EXAMPLE.stem).main()

    return call


def row_of(output, name):
    return list(map(float, re.search(rf"^{name} +(.*)$", output, re.M)[1].split()))


def check(output, folder):
    plain, ours = row_of(output, "unpatched"), row_of(output, "patched")
    assert ours[:2] == pytest.approx(plain[:2], abs=0.05)
    assert ours[1] < ours[0] - 1
    assert ours[2] > 0
    counts = {name: int(count) for count, name in re.findall(r"^ +(\d+) (\w+)$", output, re.M)}
    for name, count in {"norm": 5, "rotary": 4, "swiglu": 2}.items():
        assert counts[f"{name}_forward"] == counts[f"{name}_backward"] == count
    assert counts["linear_cross_entropy_forward"] == 1
    assert f"calls {sum(counts.values())} kernels" in output
    assert "::Backward" not in output and "dependence" not in output
    ids = transformers.AutoTokenizer.from_pretrained(folder)(" ".join(WORDS * 2), return_tensors="pt").input_ids
    assert transformers.AutoModelForCausalLM.from_pretrained(folder)(ids, labels=ids).loss < ours[1] + 0.05


@pytest.mark.parametrize("flags", [[], ["--fp32"]])
def test_both_runs_learn_alike_and_the_result_is_saved(example, arguments, tmp_path, capsys, flags):
    example(*arguments, "--steps", 6, "--output", tmp_path / "tuned", *flags)
    check(capsys.readouterr().out, tmp_path / "tuned")


@pytest.mark.skipif(TARGET != "host", reason="gloo trains on CPU tensors")
def test_two_ranks_with_fsdp2(arguments, tmp_path):
    output = torchrun(2, EXAMPLE, *arguments, "--steps", 6, "--output", tmp_path / "tuned").stdout
    assert output.count("2 x 1 x 24 tokens a step") == 1
    check(output, tmp_path / "tuned")


@pytest.mark.slow
@pytest.mark.skipif(TARGET != "host", reason="gloo trains on CPU tensors")
def test_two_ranks_that_cut_each_batch_have_the_losses_of_one(example, arguments, tmp_path, capsys):
    options = [*arguments, "--steps", 6, "--batch-size", 3, "--length", 23, "--fp32"]
    example(*options)
    alone = row_of(capsys.readouterr().out, "patched")
    output = torchrun(2, EXAMPLE, *options, "--context-parallel", 2, "--output", tmp_path / "tuned").stdout
    assert output.count("1 x 3 x 23 tokens a step") == 1 and "flash_attn_varlen_backward" in output
    assert row_of(output, "patched")[:2] == pytest.approx(alone[:2], abs=0.01)
    check(output, tmp_path / "tuned")


@pytest.mark.parametrize("saved", ["a b\r\nc\r\n", "\ufeffa b\nc\n", "a b\rc\r"])
def test_a_file_reads_alike_however_it_was_saved(example, tmp_path, saved):
    (tmp_path / "notes.txt").write_bytes(saved.encode())
    assert importlib.import_module("options").read_bytes(tmp_path / "notes.txt") == b"a b\nc\n"


def test_the_extra_installs_what_the_examples_need():
    extra = [Requirement(line) for line in importlib.metadata.requires("mindspeed_ops") if "examples" in line]
    lines = (ROOT / "examples/requirements.txt").read_text().splitlines()
    assert {each.name for each in extra} == {Requirement(line).name for line in lines if not line.startswith("#")}


def test_what_it_cannot_use(example, arguments, tmp_path, capsys):
    (tmp_path / "binary").write_bytes(b"\xff\xfe\x00")
    gpt2 = transformers.GPT2Config(vocab_size=64, n_embd=8, n_layer=1, n_head=1)
    cases = {
        "must be UTF-8 text": [tmp_path / "binary", *arguments[1:]],
        "No such file": [tmp_path / "missing", *arguments[1:]],
        "the 240 tokens of the text, got 241": [*arguments, "--length", 241],
        "must be a new or an empty folder": [*arguments, "--output", tmp_path / "model"],
        "--steps must be at least 2": [*arguments, "--steps", 1],
        "--context-parallel must divide the 1 ranks": [*arguments, "--context-parallel", 2],
        "must be of a family that it knows": arguments,
    }
    for message, case in cases.items():
        if case is arguments:
            transformers.GPT2LMHeadModel(gpt2).save_pretrained(tmp_path / "model")
        with pytest.raises(SystemExit, match="2"):
            example(*case)
        assert message in capsys.readouterr().err


@torch.no_grad()
def test_the_pretrained_model_generates_the_same_text():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(DEVICE)
    except OSError as error:
        pytest.skip(f"the hub cannot be reached: {error}")
    question = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True, return_tensors="pt").to(DEVICE)

    def answer():
        output = model.generate(**prompt, max_new_tokens=8, output_logits=True, return_dict_in_generate=True)
        return tokenizer.decode(output.sequences[0, prompt["input_ids"].shape[1] :]), output.logits

    expected, logits = answer()
    with patch_transformers(model), counting() as kernels:
        model.train().eval()
        text, got = answer()
    assert "Paris" in text
    assert text == expected
    assert_near(got, logits, 1e-4)
    assert [kernels[f"{name}_forward"] for name in ("norm", "rotary", "swiglu")] == [8 * 61, 8 * 60, 8 * 30]

"""Unchanged trainers under `mindspeed-ops run --patch`, each beside an unpatched run.

LLaMA-Factory and ms-swift pin other versions, so each needs an environment of its own that also has the wheel.
MINDSPEED_TEST_TRAINERS lists the `bin` folders of those, as PATH does.
"""

import json
import os
import re
import shutil
import sys
from pathlib import Path

import pytest
from processes import ROOT, TARGET, free_port, run, slowly
from small_checkpoint import WORDS, save_checkpoint
from trainer_script import train

pytestmark = pytest.mark.skipif(TARGET != "host", reason="these train on CPU tensors")
COMMON = "--max_steps 3 --report_to none --logging_steps 1 --learning_rate 0.01"
(README_LINE,) = re.findall(
    r"^mindspeed-ops run --patch -- trl (.*?)\n```", (ROOT / "README.md").read_text(), re.M | re.S
)
ARGUMENTS = {
    "trl": re.sub(r"(?<=--model_name_or_path )\S+", "model", README_LINE.replace("\\\n", "")),
    "llamafactory-cli": "train --stage sft --do_train --finetuning_type lora --model_name_or_path model --dataset d "
    "--dataset_dir data --template chatml --bf16 true --use_cpu true",
    "swift": "sft --model model --model_type llama --template chatml --tuner_type lora --dataset data/train.jsonl "
    "--torch_dtype bfloat16 --check_model false --bf16 true --use_cpu true",
}
LOSS_KERNELS = {"trl": "linear_log_probs", "llamafactory-cli": "linear_cross_entropy", "swift": "cross_entropy"}
QUIET = {"HF_HUB_OFFLINE": 1, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": 1}


def losses_in(folder):
    state = json.loads(max(folder.rglob("trainer_state.json")).read_text())
    return [entry["loss"] for entry in state["log_history"] if "loss" in entry]


def summary_in(result):
    """The text, and each kernel's calls."""
    (_, summary) = result.stderr.split("mindspeed_ops: summary")
    calls = summary[summary.index("Kernel calls") : summary.index("Fallbacks")]
    return summary, {name: int(count) for count, name in re.findall(r"^ +(\d+) .* (\w+)$", calls, re.M)}


def check(result, ours, plain, loss_kernel, steps=3):
    summary, calls = summary_in(result)
    assert len(ours) == 3 and ours == pytest.approx(plain, rel=0.01) and ours[2] < ours[0]
    assert summary.count("\nModel ") == 1 and "Model llama\n" in summary and "Fallbacks: 0" in summary
    assert calls["rotary_backward"] == 4 * steps and calls["norm_backward"] >= 4 * steps
    assert sum(count for name, count in calls.items() if re.fullmatch("flash_attn.*backward", name)) == 2 * steps
    assert calls[f"{loss_kernel}_forward"] == steps


@pytest.mark.parametrize("name", ["trl", slowly("llamafactory-cli"), slowly("swift")])
def test_a_command_line_trainer(name, tmp_path):
    folders = os.path.dirname(sys.executable) if name == "trl" else os.environ.get("MINDSPEED_TEST_TRAINERS", "")
    if not (program := shutil.which(name, path=folders)):
        pytest.skip(f"{name} is not installed")
    save_checkpoint(tmp_path / "model")
    (tmp_path / "data").mkdir()
    texts = [" ".join((WORDS * 3)[: 12 + count]) for count in range(16)]
    rows = [{"text": text} if name == "trl" else {"instruction": "the", "input": "", "output": text} for text in texts]
    (tmp_path / "data/train.jsonl").write_text("\n".join(map(json.dumps, rows)))
    if name == "llamafactory-cli":
        (tmp_path / "data/dataset_info.json").write_text(json.dumps({"d": {"file_name": "train.jsonl"}}))
    command = [program, *ARGUMENTS[name].split(), *COMMON.split(), "--gradient_accumulation_steps", 1, "--output_dir"]
    options = {"cwd": tmp_path, "env": QUIET | {"HF_HOME": tmp_path / "cache", "MODELSCOPE_CACHE": tmp_path / "cache"}}
    result = run(Path(program).with_name("mindspeed-ops"), "run", "--patch", "--", *command, "ours", **options)
    run(*command, "plain", **options)
    check(result, losses_in(tmp_path / "ours"), losses_in(tmp_path / "plain"), LOSS_KERNELS[name])


@pytest.mark.parametrize("launcher", ["torchrun", slowly("accelerate")])
def test_a_trainer_script_on_two_ranks_with_fsdp2(launcher, tmp_path):
    pytest.importorskip("accelerate")
    folder = save_checkpoint(tmp_path / "model")
    command = {
        "torchrun": "torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port",
        "accelerate": "accelerate.commands.launch --multi_gpu --num_processes 2 --main_process_port",
    }[launcher]
    result = run(
        *(sys.executable, "-m", "mindspeed_ops", "run", "--patch", "--", sys.executable, "-m", *command.split()),
        *(free_port(), ROOT / "tests/trainer_script.py", folder, tmp_path / "ours"),
        env=QUIET | {"ACCELERATE_USE_CPU": "true"},
    )
    train(folder, tmp_path / "plain", 1)
    check(result, losses_in(tmp_path / "ours"), losses_in(tmp_path / "plain"), "linear_cross_entropy", steps=6)
    assert "summary of 2 processes" in result.stderr

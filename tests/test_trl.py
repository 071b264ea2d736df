"""The group "trl": its functions beside TRL's own, and TRL's trainers with and without the patch."""

import functools

import pytest
import torch
from harness import KernelCalls, assert_same, randn
from processes import TARGET, slowly
from small_checkpoint import WORDS, save_checkpoint
from softmax_oracle import assert_within, head_of

import mindspeed_ops

trl = pytest.importorskip("trl", minversion="1.21")
datasets = pytest.importorskip("datasets")
pytestmark = pytest.mark.skipif(TARGET != "host", reason="these run on CPU tensors")
BF16 = torch.bfloat16


@pytest.fixture
def utils():
    from trl.trainer import utils

    return utils


def step(call, leaves):
    leaves = [leaf.clone().requires_grad_() for leaf in leaves]
    with KernelCalls() as recorder:
        results = call(*leaves)
        results = list(results) if isinstance(results, tuple) else [results]
        tracked = [result for result in results if result is not None and result.requires_grad]
        loss = sum((result * torch.arange(result.numel()).view(result.shape).cos()).sum() for result in tracked)
        gradients = torch.autograd.grad(loss, leaves)
    return [*results, *gradients], {kernel._opname for kernel, *_ in recorder.calls}


def assert_like_theirs_in_float32(call, leaves, kernel, autocast=False):
    """TRL rounds its logits to the inputs' type, so it gets the same values in float32."""
    expected, _ = step(call, [leaf.float() for leaf in leaves])
    with mindspeed_ops.provide("trl"), torch.autocast("cpu", BF16, enabled=autocast):
        got, kernels = step(call, [leaf.float() if autocast else leaf for leaf in leaves])
    assert kernels == {f"{kernel}_forward", f"{kernel}_backward"}
    for index, (ours, theirs) in enumerate(zip(got, expected, strict=True)):
        if theirs is None or theirs.dtype == torch.bool:
            assert ours is None if theirs is None else theirs.any() and torch.equal(ours, theirs)
        else:
            assert_within(ours, theirs.detach().double(), 1e-4 if index < len(got) - len(leaves) else 1e-2)


@pytest.mark.parametrize(
    ("rest", "autocast"),
    [((), False), ((5.0, 0.5, ("log_probs", "is_top1"), None, None, 290), True), ((None, 2.0, ("entropy",)), False)],
)
def test_the_chunked_log_probabilities(utils, rest, autocast):
    leaves = [*head_of((12,), 16, 300), randn(300, dtype=BF16)]
    targets = torch.randint(290, (12,))
    targets[:4] = torch.nn.functional.linear(*(leaf.float() for leaf in leaves))[:4, :290].argmax(-1)

    def call(*head):
        return utils._ChunkedLogProbFunction.apply(*head, targets, 0.7, 128, *rest)

    assert_like_theirs_in_float32(call, leaves, "linear_log_probs", autocast)


@pytest.mark.parametrize("case", ["float32", "support_ids", "score_ids", "ZeRO-3", "a scale of zero"])
def test_what_the_kernels_do_not_cover_stays_with_trl(utils, case):
    targets, ids = torch.arange(6), torch.arange(8).expand(6, 8)
    leaves = head_of((6,), 16, 50, torch.float32 if case == "float32" else BF16)

    def call(hidden, weight):
        if case == "ZeRO-3":
            weight.ds_id = 0
        rest = [ids if case == name else None for name in ("support_ids", "score_ids")]
        scale = float(case != "a scale of zero")
        return utils._ChunkedLogProbFunction.apply(hidden, weight, None, targets, 1.0, 32, None, scale, (), *rest)

    expected, _ = step(call, leaves)
    with mindspeed_ops.provide("trl"):
        got, kernels = step(call, leaves)
    assert not kernels and expected[0].all()
    assert_same(*([each for each in results if each is not None] for results in (got, expected)))


@pytest.mark.parametrize("rest", [(0.0,), (0.5, 2.0, 0.5, 5.0, 2.0, None, 290), (1.0, 0.8, 1.0, None, 1.0, 3.0)])
def test_the_chunked_divergence(rest):
    from trl.trainer import distillation_trainer

    teacher = [*head_of((12,), 24, 300), None]

    def call(hidden, weight, bias):
        given = [None if each is None else each.to(hidden.dtype) for each in teacher]
        return distillation_trainer.ChunkedDivergenceFunction.apply(hidden, weight, bias, *given, *rest)

    assert_like_theirs_in_float32(call, [*head_of((12,), 16, 300), randn(300, dtype=BF16)], "linear_divergence")


@pytest.mark.parametrize("each", [(), (4,)])
def test_the_functions_of_given_logits(utils, each):
    logits, index, mask = randn(2, 7, 300, dtype=BF16), torch.randint(300, (2, 6, *each)), torch.rand(2, 6, *each) < 0.7
    for call in [
        lambda x: utils.selective_log_softmax(x[:, :-1], index),
        lambda x: utils.selective_log_softmax(x[:, :-1], index, 0.7, row_mask=mask),
        lambda x: utils.entropy_from_logits(x, chunk_size=4),
    ]:
        assert_like_theirs_in_float32(call, [logits], "log_probs")


def rollouts(self, input_ids, **_):
    """Rounding could tip a sample either way, and then the two runs would train on different text."""
    completions = torch.randint(3, 13, (len(input_ids), 6), generator=torch.Generator().manual_seed(0))
    completions[0, 3:] = 1
    return torch.cat([input_ids, completions], 1)


def train(name, folder):
    texts = [" ".join((WORDS * 2)[start : start + 5]) + " " for start in range(4)]
    rows, arguments, options = {
        "SFT": ({"text": [3 * text for text in texts]}, {}, {}),
        "DPO": ({"prompt": texts, "chosen": texts[::-1], "rejected": ["a a . tile"] * 4}, {}, {}),
        "GRPO": (
            {"prompt": texts[:1] * 3},
            {"reward_funcs": lambda completions, **_: [float(len(text)) for text in completions]},
            {"num_generations": 4, "max_completion_length": 6, "beta": 0.1, "temperature": 0.8},
        ),
    }[name]
    config = getattr(trl, f"{name}Config")(
        output_dir=folder / "out",
        max_steps=3,
        per_device_train_batch_size=4,
        learning_rate=1e-3,
        bf16=True,
        use_cpu=True,
        logging_steps=1,
        report_to="none",
        save_strategy="no",
        disable_tqdm=True,
        **options,
    )
    dataset = datasets.Dataset.from_dict(rows)
    trainer = getattr(trl, f"{name}Trainer")(model=str(folder), args=config, train_dataset=dataset, **arguments)
    trainer.train()
    return [entry for entry in trainer.state.log_history if "loss" in entry]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", [slowly("SFT"), "DPO", "GRPO"])
def test_a_trainer_learns_as_it_does_unpatched(name, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("transformers.LlamaForCausalLM.generate", rollouts)
    run = functools.partial(train, name, save_checkpoint(tmp_path))
    plain = run()
    with mindspeed_ops.auto_patch() as patch:
        ours, summary = run(), repr(patch)
    assert "linear_log_probs_forward" in summary and "linear_log_probs_backward" in summary
    assert len(ours) == 3 and ours[2]["loss"] != pytest.approx(ours[0]["loss"], rel=0.1)
    for key in ("loss", "grad_norm", "entropy"):
        assert [entry[key] for entry in ours] == pytest.approx([entry[key] for entry in plain], rel=0.01)

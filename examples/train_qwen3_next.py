"""Trains a small Qwen3-Next from scratch twice, side by side: with mindspeed_ops patched in, and without.

Then it generates text, and compares the logits of the two at each step.
"""

from __future__ import annotations

import argparse
import os
import statistics
import time

import torch
import transformers
from generation import generate, replay
from options import add_training_options, positive, text_of
from tiny_qwen import as_tokens, build_model, draw_batch

import mindspeed_ops

PROMPT_BYTES = 16
# A CPU without bf16 instructions multiplies bf16 matrices some ten times slower than fp32, so autocast is no default.
PRECISIONS = {
    "mixed": "both models in fp32; the patched one gives bf16 to the delta rule, attention, experts and LM head",
    "bf16": "both models under bf16 autocast",
    "fp32": "both models in fp32; the delta rule, attention, the experts and the LM head run their PyTorch references",
}


class Trainer:
    def __init__(self, device: str, bf16: bool, learning_rate: float) -> None:
        self.model = build_model().to(device).train()
        self.losses: list[float] = []
        self.seconds: list[float] = []
        self._optimizer = torch.optim.AdamW(self.model.parameters(), lr=learning_rate)
        self.autocast = torch.autocast(device, dtype=torch.bfloat16, enabled=bf16)

    def step(self, batch: torch.Tensor) -> None:
        start = time.perf_counter()
        with self.autocast:
            loss = self.model(input_ids=batch, labels=batch).loss
        self._optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self._optimizer.step()
        self.losses.append(loss.item())
        self.seconds.append(time.perf_counter() - start)

    def recent(self, steps: int) -> tuple[float, float]:
        """The mean loss and the median milliseconds of the last steps."""
        return statistics.mean(self.losses[-steps:]), 1000 * statistics.median(self.seconds[-steps:])


def parse_options() -> tuple[argparse.Namespace, torch.Tensor]:
    parser = argparse.ArgumentParser(description=__doc__)
    add_training_options(parser, steps=60, batch_size=8, length=128, learning_rate=2e-3)
    parser.add_argument("--generate", type=positive, default=64, help="bytes to generate after training")
    precision = parser.add_mutually_exclusive_group()
    for name in ("bf16", "fp32"):
        precision.add_argument(f"--{name}", dest="precision", action="store_const", const=name, help=PRECISIONS[name])
    parser.set_defaults(precision="mixed")
    options = parser.parse_args()
    text = as_tokens(text_of(parser, options))
    if not 2 <= options.length <= len(text):
        parser.error(f"--length must be from 2 to the {len(text)} bytes of the text, got {options.length}")
    return options, text


def train(ours: Trainer, plain: Trainer, text: torch.Tensor, options: argparse.Namespace) -> None:
    print(f"{'step':>9}  {'loss':>8}  {'unpatched':>9}  {'ms a step':>9}  {'unpatched':>9}", flush=True)
    generator = torch.Generator().manual_seed(0)
    shown = 0
    for step in range(1, options.steps + 1):
        batch = draw_batch(text, options.batch_size, options.length, generator).to(ours.model.device)
        for trainer in (ours, plain) if step % 2 else (plain, ours):
            trainer.step(batch)
        if step in (1, options.steps) or step % 10 == 0:
            (loss, ms), (plain_loss, plain_ms) = ours.recent(step - shown), plain.recent(step - shown)
            progress = f"{step}/{options.steps}"
            print(f"{progress:>9}  {loss:8.4f}  {plain_loss:9.4f}  {ms:9.0f}  {plain_ms:9.0f}", flush=True)
            shown = step

    gaps = [abs(a - b) for a, b in zip(ours.losses, plain.losses, strict=True)]
    ms, plain_ms = ours.recent(options.steps)[1], plain.recent(options.steps)[1]
    print(
        f"loss {ours.losses[0]:.3f} -> {ours.losses[-1]:.3f}, never more than {max(gaps):.4f} from the unpatched "
        f"model's, and {statistics.mean(gaps):.4f} on average"
    )
    print(f"median step {ms:.0f} ms, unpatched {plain_ms:.0f} ms ({plain_ms / ms:.2f}x)")


def compare_generation(ours: Trainer, plain: Trainer, text: torch.Tensor, count: int) -> None:
    plain.model.load_state_dict(ours.model.state_dict())
    prompt = text[:PROMPT_BYTES].long().to(ours.model.device)
    with ours.autocast:
        tokens, logits = generate(ours.model, prompt, count)
        expected = replay(plain.model, prompt, tokens)
    start, rest = (bytes(part.tolist()).decode(errors="replace") for part in (prompt, tokens))
    print(f"generated {start!a} -> {rest!a}")
    errors = (logits - expected).norm(dim=1) / expected.norm(dim=1)
    agreed = int((logits.argmax(1) == expected.argmax(1)).sum())
    print(
        f"logits against the unpatched model's with the same weights: relative error {errors.median():.1e} at the "
        f"median step, {errors.max():.1e} at the worst; the same best byte at {agreed} of {len(tokens)} steps"
    )


def main() -> None:
    options, text = parse_options()
    transformers.logging.set_verbosity_error()
    if options.precision == "fp32":
        # This run asks for the references, which strict mode would refuse.
        os.environ["MINDSPEED_OPS_STRICT"] = "0"
    device = mindspeed_ops.get_available_device()
    ours, plain = (Trainer(device, options.precision == "bf16", options.learning_rate) for _ in range(2))
    cube_dtype = torch.bfloat16 if options.precision == "mixed" else None
    parameters = sum(parameter.numel() for parameter in ours.model.parameters())
    print(f"{parameters:,} parameters, {len(text):,} bytes of text, {mindspeed_ops.status().target} wheel on {device}")
    print(PRECISIONS[options.precision])
    with mindspeed_ops.patch_transformers(ours.model, linear_cross_entropy=True, cube_dtype=cube_dtype, attention=True):
        train(ours, plain, text, options)
        compare_generation(ours, plain, text, options.generate)


if __name__ == "__main__":
    main()

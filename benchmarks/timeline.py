"""Draws a few microseconds of one core, as estimated: the docs' pictures of the add-norm and of the convolution."""

from __future__ import annotations

import argparse
import sys

import torch

import mindspeed_ops

START_US, SPAN_US, LEFT, WIDTH = 20.0, 6.0, 110, 780
TRACKS = {"MTE2": ("copies in", "#4c78a8"), "V": ("vector", "#f58518"), "MTE3": ("copies out", "#54a24b")}


def add_norm() -> mindspeed_ops.sim.Profile:
    x = torch.ones(16384, 2048, dtype=torch.bfloat16)
    with mindspeed_ops.sim.profile() as profile:
        mindspeed_ops.npu_add_rms_norm_bias(x, x, x[0])
    return profile


def conv_backward() -> mindspeed_ops.sim.Profile:
    x = torch.ones(1, 16384, 8192, dtype=torch.bfloat16)
    y, _ = mindspeed_ops.causal_conv1d(x, x[0, :4].clone().requires_grad_(), activation="silu")
    with mindspeed_ops.sim.profile() as profile:
        y.backward(x)
    return profile


PICTURES = {"add-norm": add_norm, "conv-backward": conv_backward}


def position(us: float) -> float:
    return round(LEFT + WIDTH * min(max((us - START_US) / SPAN_US, 0), 1), 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("picture", nargs="?", default="add-norm", choices=list(PICTURES))
    profile = PICTURES[parser.parse_args().picture]()
    shapes = [
        f'<text x="{position(START_US + us)}" y="128" text-anchor="middle">{START_US + us:.0f}</text>'
        for us in range(7)
    ]
    shapes.append('<text x="4" y="128">estimated µs</text>')
    for row, (pipe, (label, colour)) in enumerate(TRACKS.items()):
        top = 8 + 34 * row
        shapes.append(f'<text x="4" y="{top + 18}">{pipe} {label}</text>')
        for _, on, start, duration in profile.kernels[0].timeline:
            left, right = position(start), position(start + duration)
            if on == pipe and left < right:
                size = f'width="{right - left:.1f}" height="28"'
                shapes.append(f'<rect x="{left}" y="{top}" {size} fill="{colour}" stroke="white" stroke-width="0.6"/>')
    svg = '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 910 138" font-family="sans-serif" font-size="12">'
    sys.stdout.write("\n".join([svg, '<rect width="910" height="138" fill="white"/>', *shapes, "</svg>\n"]))


if __name__ == "__main__":
    main()

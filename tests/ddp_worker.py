"""Trains the example's model for a few steps, each rank on its share of one batch. Started by test_ddp.py."""

import os
import sys

import torch
from options import read_bytes
from tiny_qwen import as_tokens, build_model, draw_batch
from torch import distributed

import mindspeed_ops

rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
distributed.init_process_group("gloo")
model = build_model()
mindspeed_ops.patch_transformers(model, linear_cross_entropy=True, cube_dtype=torch.bfloat16)
before = [parameter.detach().clone() for parameter in model.parameters()]
parallel = torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
text, generator = as_tokens(read_bytes(None)), torch.Generator().manual_seed(0)
for _ in range(3):
    share = draw_batch(text, 4, 48, generator).chunk(ranks)[rank]
    optimizer.zero_grad()
    # The auxiliary loss of a batch is not the mean of its shares' losses.
    parallel(input_ids=share, labels=share, output_router_logits=False).loss.backward()
    optimizer.step()
moved = [parameter.detach() - start for parameter, start in zip(model.parameters(), before, strict=True)]
torch.save(torch.cat([change.flatten() for change in moved]), f"{sys.argv[1]}/{rank}-of-{ranks}.pt")
distributed.destroy_process_group()

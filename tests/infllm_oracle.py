"""InfLLM's choice of blocks in float64, one sequence at a time."""

import math

import torch
import torch.nn.functional as F


def compressed(k, size=32, stride=16):
    if len(k) < size:
        return k[:0].double()
    return F.avg_pool1d(k.double().flatten(1).T[None], size, stride)[0].T.unflatten(1, k.shape[1:])


def window_scores(q, fine, coarse, causal, scale=None):
    def terms(keys, stride):
        logits = q.double().transpose(0, 1) @ keys.double().repeat_interleave(group, 1).permute(1, 2, 0)
        lag = len(keys) - math.trunc((len(q) - stride + 1) / stride)
        seen = torch.tensor([(i + 1) // stride - 1 + lag if causal else len(keys) for i in range(len(q))])
        return (logits * (scale or q.shape[2] ** -0.5)).exp() * (torch.arange(len(keys)) < seen[:, None])

    group = q.shape[1] // fine.shape[1]
    total = terms(coarse, 16 if len(fine) == len(coarse) else 64).sum(2, keepdim=True)
    return torch.where(total > 0, terms(fine, 16) / total, 0).unflatten(0, (-1, group)).sum(1)


def pooled(scores, cached, blocks, local_blocks, init_blocks, block_size=64, stride=16):
    ratio = block_size // stride
    padded = F.pad(scores.double(), (1, ratio * blocks + 1), value=-math.inf)
    result = F.max_pool1d(padded, ratio + 1, ratio)[..., :blocks] if scores.shape[1] else padded[..., :blocks]
    for token in range(scores.shape[1]):
        own = (token + cached) // block_size
        result[:, token, :init_blocks] = result[:, token, max(own - local_blocks, 0) : own + 1] = math.inf
    return result


def selected(scores, cached, topk, block_size=64):
    topk = min(topk, scores.shape[2])
    chosen = torch.full((*scores.shape[:2], topk), -1, dtype=torch.int32)
    for head, rows in enumerate(scores.tolist()):
        for token, row in enumerate(rows):
            past = enumerate(row[: max((token + cached) // block_size + 1, 0)])
            best = sorted((math.inf if math.isnan(score) else -score, block) for block, score in past)[:topk]
            chosen[head, token, : len(best)] = torch.tensor(sorted(block for _, block in best))
    return chosen

"""DeepSeek's sparse attention in float64, one query or one group at a time."""

import itertools

import torch


def slots_of(indices, keys):
    """The slots of one list that name a key, and those keys."""
    slots = ((indices >= 0) & (indices < keys)).nonzero()[:, 0]
    return slots, indices[slots].long()


def sparse_mla(q, kv, indices, scale, v_dim, sinks=None):
    outs, lse, probs = [], torch.zeros(q.shape[:2]).double(), torch.zeros(indices.shape).double()
    for t, query in enumerate(q):
        slots, keys = slots_of(indices[t], len(kv))
        logits = scale * query @ kv[keys].T
        total = (logits if sinks is None else torch.cat([logits, sinks[:, None]], 1)).logsumexp(1)
        shares = (logits - total[:, None]).exp()
        outs.append(shares @ kv[keys, :v_dim])
        lse[t], probs[t, slots] = total.detach(), shares.detach().sum(0)
    return torch.stack(outs), lse, probs


def scores_of(query, keys, weights):
    return weights @ (query @ keys.T).relu()


def indexer_kl_loss(q, k, weights, indices, target):
    total = 0 * q.sum()
    for t, query in enumerate(q):
        slots, keys = slots_of(indices[t], len(k))
        if (mass := target[t, slots].double().sum()) > 0:
            log_probs = scores_of(query, k[keys], weights[t]).log_softmax(0)
            total = total + torch.nn.functional.kl_div(log_probs, target[t, slots].double() / mass, reduction="sum")
    return total / len(q)


def compress_kv(kv, gate, position_bias, cu_seqlens, overlap=False):
    ratio, channels = position_bias.shape
    width, rows, offsets = channels // 2 if overlap else channels, [], [0]
    for begin, end in itertools.pairwise(cu_seqlens.tolist()):
        for first in range(begin, end - ratio + 1, ratio):
            parts = [(first, slice(-width, None))] + [(first - ratio, slice(width))] * (overlap and first > begin)
            values = torch.cat([kv[t : t + ratio, cols] for t, cols in parts])
            logits = torch.cat([gate[t : t + ratio, cols] + position_bias[:, cols] for t, cols in parts])
            rows.append((logits.softmax(0) * values).sum(0))
        offsets.append(len(rows))
    # The empty slice keeps a result without groups in the graph.
    zeros = (kv[:0].sum() + kv.new_zeros(width)).expand(len(kv) // ratio - len(rows), width)
    return torch.cat([*(row[None] for row in rows), zeros]), offsets

"""Runs checks on real gloo ranks. They are forked from one fresh process, so the imports are paid for once."""

import datetime
import multiprocessing
import os
import sys
import tempfile

import torch
import torch._dynamo  # Dispatch modes and checkpointing import it, which each rank would otherwise do for itself.
from processes import run
from torch import distributed

TIMEOUT = datetime.timedelta(seconds=120)


def _serve(rank, count, store, checks):
    distributed.init_process_group("gloo", f"file://{store}", TIMEOUT, count, rank)
    for check in checks:
        torch.manual_seed(0)
        check()
        os.write(1, f"{check.__name__} passed\n".encode())
    sys.stdout.flush()
    distributed.destroy_process_group()


def fork_ranks(names):
    """A worker's main. Its arguments are the number of ranks, and which of its global `names` each rank calls."""
    os.environ.update(GLOO_SOCKET_IFNAME="lo", MINDSPEED_OPS_STRICT="1")
    torch.set_num_threads(1)
    count, checks = int(sys.argv[1]), [names[name] for name in sys.argv[2:]]
    with tempfile.TemporaryDirectory() as folder:
        fork = multiprocessing.get_context("fork").Process
        ranks = [fork(target=_serve, args=(rank, count, f"{folder}/store", checks)) for rank in range(count)]
        for rank in ranks:
            rank.start()
        for rank in ranks:
            rank.join()
    sys.exit(any(rank.exitcode for rank in ranks))


def on_ranks(count, worker, *checks):
    """How many ranks have passed each check. It raises if one has failed."""
    lines = run(sys.executable, worker, count, *checks, env={"OMP_NUM_THREADS": 1}).stdout.splitlines()
    return [lines.count(f"{check} passed") for check in checks]

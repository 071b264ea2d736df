"""Runs each `.py` file of a folder in a process of its own, and writes its output and exit status beside it.

The processes are forked from this one, so they share the seconds that importing torch and transformers takes.
"""

import multiprocessing
import os
import runpy
import sys
from pathlib import Path

import mindspeed_ops  # noqa: F401  # isort: skip
import transformers.modeling_utils  # noqa: F401


def run(script):
    os.chdir(script.parent)
    for stream, suffix in ((sys.stdout, ".out"), (sys.stderr, ".err")):
        os.dup2(os.open(script.with_suffix(suffix), os.O_WRONLY | os.O_CREAT), stream.fileno())
    runpy.run_path(str(script), run_name="__main__")


for script in sorted(Path(sys.argv[1]).glob("*.py")):
    child = multiprocessing.get_context("fork").Process(target=run, args=[script])
    child.start()
    child.join()
    script.with_suffix(".status").write_text(str(child.exitcode))

"""Runs a script in this process, or any command as a child, with the variables that our start-up hook obeys."""

from __future__ import annotations

import os
import runpy
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from multiprocessing.util import Finalize
from pathlib import Path

from .._bootstrap.environment import flag
from .._bootstrap.problem import Problem
from ..integrations.trainers.start_up import obey_variables
from ..integrations.trainers.variables import LEAVE, PATCH, PROVIDE, RECORDS

PASSED_ON = (signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
# A terminal sends these to the child itself.
OUTLIVED = (signal.SIGINT, signal.SIGQUIT)


def hook_problem() -> Problem | None:
    """Asks a fresh Python, as a trainer's children are."""
    probe = [sys.executable, "-c", "import sys; sys.exit('_mindspeed_ops_hook' not in sys.modules)"]
    if subprocess.run(probe, env=os.environ | {PATCH: "1"}, capture_output=True).returncode == 0:
        return None
    return Problem(
        f"{sys.executable} does not run mindspeed_ops.pth, so --patch and --provide cannot reach other processes",
        "Install the wheel into that Python's own site-packages: not with `pip install --target`, nor on PYTHONPATH.",
    )


def set_variables(patch: bool, leave: Sequence[str], groups: Sequence[str]) -> None:
    """They add to what the variables hold already."""
    if patch:
        os.environ[PATCH] = "1"
    for variable, names in ((LEAVE, leave), (PROVIDE, groups)):
        if names:
            os.environ[variable] = ",".join(filter(None, [os.environ.get(variable), *names]))


def summarise_at_exit() -> None:
    """Within another launcher's run, that one prints the summary."""
    if not flag(PATCH) or os.path.isdir(os.environ.get(RECORDS, "")):
        return
    from ..integrations.trainers.recorder import EXIT_PRIORITY, read_records
    from ..integrations.trainers.summary import summarise

    def finish(folder: Path) -> None:
        print(summarise(read_records(folder)), file=sys.stderr, flush=True)
        shutil.rmtree(folder, ignore_errors=True)

    os.environ[RECORDS] = tempfile.mkdtemp(prefix="mindspeed_ops-")
    Finalize(None, finish, [Path(os.environ[RECORDS])], exitpriority=EXIT_PRIORITY - 1)


def run_script(script: str, arguments: Sequence[str]) -> None:
    sys.argv = [script, *arguments]
    # Python has put the working folder here, or that of the console script, unless it was told to add no folder.
    if not (sys.flags.isolated or getattr(sys.flags, "safe_path", False)):
        sys.path[0] = str(Path(script).resolve().parent)
    obey_variables()
    runpy.run_path(script, run_name="__main__")


def run_command(program: str, words: Sequence[str]) -> int:
    """Returns the status as a shell gives it."""
    child: subprocess.Popen[bytes] | None = None
    early: list[int] = []

    def pass_on(number: int, _: object) -> None:
        if child is None:
            early.append(number)
        elif number in PASSED_ON:
            child.send_signal(number)

    for number in (*PASSED_ON, *OUTLIVED):
        # Under nohup, the child must inherit that the signal is ignored.
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, pass_on)
    # The command may name an open file, as in `<(...)`.
    child = subprocess.Popen(words, executable=program, close_fds=False)
    for missed in early:
        child.send_signal(missed)
    status = child.wait()
    return status if status >= 0 else 128 - status

"""`python -m mindspeed_ops`: `run`, `doctor` and `env`."""

from __future__ import annotations

import argparse
import json
import os
import sys

from .._bootstrap import environment, runtime
from .._bootstrap.problem import Problem
from ..compat.stand_ins import GROUPS
from .doctor import examine
from .launcher import run_script


def print_env() -> int:
    manifest = runtime.manifest
    try:
        if manifest is None or manifest.device is None:
            assert runtime.blocker is not None
            raise runtime.blocker
        environment.check_carriable(manifest.vendor)
    except Problem as problem:
        print(f"mindspeed_ops: there is no export line: {problem}", file=sys.stderr)
        return 1
    print(environment.export_line(manifest.vendor))
    return 0


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m mindspeed_ops")
    commands = parser.add_subparsers(dest="command", required=True)
    run = commands.add_parser(
        "run", help="run a script, with our operators under other packages' names", allow_abbrev=False
    )
    run.add_argument(
        "--provide",
        action="append",
        default=[],
        choices=list(GROUPS),
        help="a group of import paths; it may be repeated",
    )
    # As one argument, so that a `--` among the script's own reaches it.
    run.add_argument(
        "script", nargs=argparse.REMAINDER, metavar="SCRIPT [ARGUMENTS]", help="a Python file, and what it is to get"
    )
    doctor = commands.add_parser("doctor", help="check the install, and run each operator against its reference")
    doctor.add_argument("--json", action="store_true", help="print the report as JSON")
    commands.add_parser("env", help="print the shell line that puts the kernels on CANN's path")
    options = parser.parse_args()
    if options.command == "run":
        words = options.script[1:] if options.script[:1] == ["--"] else options.script
        if not words or not os.path.exists(words[0]):
            run.error(f"cannot find the script {words[0]!r}" if words else "name a script to run")
        run_script(words[0], words[1:], options.provide)
        return 0
    if options.command == "env":
        return print_env()
    report = examine()
    print(json.dumps(report.as_dict(), indent=2) if options.json else report)
    return 1 if report.status.problems else 0

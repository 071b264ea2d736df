"""`mindspeed-ops`, or `python -m mindspeed_ops`: `run`, `doctor` and `env`."""

from __future__ import annotations

import argparse
import json
import os
import shutil
import sys

from .._bootstrap import environment, runtime
from .._bootstrap.problem import Problem
from ..compat.stand_ins import GROUPS
from ..integrations.trainers.variables import PARTS, PATCH, PROVIDE
from . import launcher
from .doctor import examine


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


def _launch(parser: argparse.ArgumentParser, options: argparse.Namespace) -> int:
    may_be_command = options.words[:1] == ["--"]
    words = options.words[may_be_command:]
    if not words:
        parser.error("name a script to run, or a command after --")
    name = words[0]
    program = shutil.which(name) if may_be_command and not name.endswith(".py") else None
    is_script = os.path.isfile(name) or os.path.isfile(os.path.join(name, "__main__.py"))
    if program is None and not is_script:
        if may_be_command and not name.endswith(".py"):
            parser.error(f"cannot find the command {name!r}")
        parser.error(f"cannot find the script {name!r}" + "; put -- before a command" * bool(shutil.which(name)))
    launcher.set_variables(options.patch, options.leave, options.provide)
    if options.leave and not environment.flag(PATCH):
        parser.error("--leave needs --patch")
    if (environment.flag(PATCH) or os.environ.get(PROVIDE)) and (problem := launcher.hook_problem()):
        # A script gets its stand-ins from this process, so only its children would go without.
        if program is not None or environment.flag(PATCH):
            parser.error(str(problem))
        print(f"mindspeed_ops: warning: {problem}", file=sys.stderr)
    launcher.summarise_at_exit()
    if program is None:
        launcher.run_script(name, words[1:])
        return 0
    try:
        return launcher.run_command(program, words)
    except OSError as error:
        parser.error(f"cannot run {name!r}: {error.strerror}")


def main() -> int:
    parser = argparse.ArgumentParser(prog="mindspeed-ops")
    commands = parser.add_subparsers(dest="command", required=True)
    run = commands.add_parser(
        "run",
        help="run a script or a command on our operators",
        usage="%(prog)s [--patch] [--leave PART]... [--provide GROUP]... (SCRIPT | -- COMMAND) [ARGUMENTS]",
        allow_abbrev=False,
    )
    run.add_argument("--patch", action="store_true", help="patch each model of transformers when it is first called")
    for option, choices, meaning in (
        ("--leave", PARTS, "a part that stays the trainer's"),
        ("--provide", GROUPS, "a group of import paths that lead to our operators"),
    ):
        run.add_argument(option, action="append", default=[], choices=list(choices), help=f"{meaning}; it may repeat")
    # As one argument, so that a `--` among the command's own reaches it.
    run.add_argument(
        "words", nargs=argparse.REMAINDER, metavar="SCRIPT | -- COMMAND", help="a Python file or a program"
    )
    doctor = commands.add_parser("doctor", help="check the install, and run each operator against its reference")
    doctor.add_argument("--json", action="store_true", help="print the report as JSON")
    commands.add_parser("env", help="print the shell line that puts the kernels on CANN's path")
    options = parser.parse_args()
    if options.command == "run":
        return _launch(run, options)
    if options.command == "env":
        return print_env()
    report = examine()
    print(json.dumps(report.as_dict(), indent=2) if options.json else report)
    return 1 if report.status.problems else 0

"""`python -m mindspeed_ops doctor` and `python -m mindspeed_ops env`."""

from __future__ import annotations

import argparse
import json
import sys

from ._bootstrap import environment, runtime
from ._bootstrap.problem import Problem
from ._doctor import examine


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
    doctor = commands.add_parser("doctor", help="check the install, and run each operator against its reference")
    doctor.add_argument("--json", action="store_true", help="print the report as JSON")
    commands.add_parser("env", help="print the shell line that puts the kernels on CANN's path")
    options = parser.parse_args()
    if options.command == "env":
        return print_env()
    report = examine()
    print(json.dumps(report.as_dict(), indent=2) if options.json else report)
    return 1 if report.status.problems else 0


if __name__ == "__main__":
    sys.exit(main())

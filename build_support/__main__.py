"""The commands of build.sh."""

from __future__ import annotations

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

from . import BUILD, ROOT, BuildError, environment, max_jobs, run, say
from .cann import find_torch_npu
from .check_cann import check_cann
from .sanitize import run_sanitized
from .stage import remove_tree
from .target import Target, select_target

DIST = ROOT / "dist"
DESCRIPTION = """Builds the mindspeed_ops wheel into dist/, and checks that it imports.
Uses the active Python if it has torch, and never replaces that torch. Otherwise makes .venv with torch 2.13.0."""
VARIABLES = """variables:
  SOC_VERSION   the target: an A2 or A3 chip such as ascend910b1, host (CPU tensors, through sim/) or none
                (pure Python). Unset, it is the chip that npu-smi reports, or host with no chip and no CANN
  ASCEND_HOME_PATH
                CANN's folder, as its set_env.sh sets it
  CATLASS_SOURCE_DIR
                a copy of CATLASS to use (default: ascend-catlass-dsl 2.1.0, installed or downloaded into build/)
  MINDSPEED_BUILD_CATLASS
                0 builds without CATLASS: the GEMMs and the chunked delta rule then run their references
  MAX_JOBS      how many compilers run at once (default: one for each core)
  PYTHON        the Python to start from (default: python3)"""
BUILD_WHEEL = "import sys, setuptools.build_meta as b; b.build_wheel(sys.argv[1], {'--global-option': '--quiet'})"
IMPORT_CHECK = """
import sys, mindspeed_ops
problems = mindspeed_ops.status().problems
sys.exit("\\n".join(map(str, problems)) if problems else 0)
"""


def assignment(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals or not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
        raise argparse.ArgumentTypeError(f"expected NAME=VALUE, got {text!r}")
    return name, value


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="bash build.sh",
        description=DESCRIPTION,
        epilog=VARIABLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    rest = argparse.REMAINDER
    parser.add_argument("--clean", action="store_true", help="remove build/ and dist/'s wheels; alone, do no more")
    parser.add_argument("--check-cann", action="store_true", help="only type-check the kernels against CANN's headers")
    parser.add_argument(
        "--default-env",
        action="append",
        default=[],
        type=assignment,
        metavar="NAME=VALUE",
        help="a variable that importing the wheel sets, unless the user has",
    )
    parser.add_argument("--run", nargs=rest, help="also install the wheel and run the example with these arguments")
    parser.add_argument("--test", nargs=rest, help="also install the wheel and run pytest with these arguments")
    parser.add_argument("--sanitize", nargs=rest, help="only run the operator tests, or these, under ASan and UBSan")
    return parser.parse_args()


def clean() -> None:
    for folder in (BUILD, ROOT / "mindspeed_ops.egg-info"):
        remove_tree(folder)
    for wheel in DIST.glob("mindspeed_ops-*.whl"):
        wheel.unlink()
    say("removed build/ and the wheels in dist/")


def build_wheel() -> Path:
    with tempfile.TemporaryDirectory() as folder:
        run(sys.executable, "-c", BUILD_WHEEL, folder, cwd=ROOT)
        (built,) = Path(folder).glob("*.whl")
        check_import(built)
        DIST.mkdir(exist_ok=True)
        wheel = Path(shutil.move(built, DIST / built.name))
    say(f"wrote {wheel.relative_to(ROOT)}, which imports")
    return wheel


def check_import(wheel: Path) -> None:
    with tempfile.TemporaryDirectory() as folder, zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder)
        run(sys.executable, "-c", IMPORT_CHECK, cwd=folder, env={**os.environ, "MINDSPEED_OPS_LIB_DIR": ""})


def run_installed(*arguments: str | Path, strict: bool = True) -> int:
    """Runs a script, which unlike `python -m` keeps the checkout's own mindspeed_ops/ off the path."""
    return subprocess.run(
        [sys.executable, *arguments], env={"MINDSPEED_OPS_STRICT": str(int(strict)), **os.environ}
    ).returncode


def main() -> int:
    options = parse_arguments()
    # Paths in the arguments are relative to where the user stands.
    os.chdir(os.environ["MINDSPEED_BUILD_CALLER"])
    arguments = sys.argv[1:]
    if options.clean:
        clean()
        arguments.remove("--clean")
        if not arguments:
            return 0
    max_jobs()
    if options.check_cann:
        return check_cann()
    target = Target("host") if options.sanitize is not None else select_target()
    if target.is_chip:
        find_torch_npu()
    if options.test is not None and not target.native:
        raise BuildError("the tests run kernels, and the pure-Python wheel has none; use SOC_VERSION=host")
    environment.ensure_torch(arguments)
    environment.ensure_build_tools()
    if options.sanitize is not None:
        environment.pip_install("--requirement", ROOT / "requirements-dev.txt")
        return run_sanitized(options.sanitize)
    os.environ["MINDSPEED_BUILD_DEFAULT_ENV"] = json.dumps(dict(options.default_env))
    wheel = build_wheel()
    if options.run is not None:
        environment.pip_install("transformers>=5.27,<5.28")
        environment.install_wheel(wheel)
        return run_installed(ROOT / "examples/train_qwen3_next.py", *options.run, strict=target.native)
    if options.test is not None:
        environment.pip_install("--requirement", ROOT / "requirements-dev.txt")
        environment.install_wheel(wheel)
        os.chdir(ROOT)
        return run_installed(ROOT / "tests/run.py", *options.test)
    return 0


if __name__ == "__main__":
    sys.exit(main())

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

from . import BUILD, BUILT_TARGET, ROOT, BuildError, environment, max_jobs, run_quietly, say
from .cann import find_torch_npu
from .check_cann import check_cann
from .files import remove_tree
from .target import Target, select_target

DIST = ROOT / "dist"
DEVELOPMENT, EXAMPLE = ROOT / "requirements-dev.txt", ROOT / "examples/requirements.txt"
DESCRIPTION = """Builds the mindspeed_ops wheel into dist/, and checks that it imports.
Uses the active Python if it has torch, and changes none of its packages: missing tools go under build/.
Otherwise makes .venv with torch 2.13.0."""
VARIABLES = """variables:
  SOC_VERSION   the target: an A2 or A3 chip such as ascend910b1, host (CPU tensors, through sim/) or none
                (pure Python). Unset, it is the chip that npu-smi reports, or host with no chip and no CANN
  ASCEND_HOME_PATH
                CANN's folder, as its set_env.sh sets it
  CATLASS_SOURCE_DIR
                a copy of CATLASS to use (default: ascend-catlass-dsl 2.1.0, installed or downloaded into build/)
  MINDSPEED_BUILD_CATLASS
                0 builds without CATLASS: the operators on the cube then run their references
  MAX_JOBS      how many compilers run at once (default: one for each core)
  PYTHON        the Python to start from (default: python3)"""
BUILD_WHEEL = "import sys, setuptools.build_meta as b; b.build_wheel(sys.argv[1], {'--global-option': '--quiet'})"
IMPORT_CHECK = """
import sys
try:
    import mindspeed_ops
    problems = [str(problem) for problem in mindspeed_ops.status().problems]
except ImportError as error:
    problems = [str(error)]
sys.exit("\\n".join(problems) if problems else 0)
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
    parser.add_argument("--check-cann", action="store_true", help="only check the kernels against CANN's headers")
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
    parser.add_argument("--exec", nargs=rest, help="only run this command, where the tests' packages are")
    return parser.parse_args()


def clean() -> None:
    for folder in (BUILD, ROOT / "mindspeed_ops.egg-info"):
        remove_tree(folder)
    for wheel in DIST.glob("mindspeed_ops-*.whl"):
        wheel.unlink()
    say("removed build/ and the wheels in dist/")


def build_wheel(target: Target) -> Path:
    say(f"building for {target.name}: {target.reason}")
    with tempfile.TemporaryDirectory() as folder:
        run_quietly(sys.executable, "-c", BUILD_WHEEL, folder, cwd=ROOT, progress=BUILT_TARGET)
        (built,) = Path(folder).glob("*.whl")
        problems = import_problems(built)
        # An image is built where there is no driver, and runs where there is one.
        lacks_driver = bool(problems) and all("the Ascend driver" in problem for problem in problems)
        # A broken wheel must not replace a good one, and its owner may still want to look at it.
        destination = BUILD if problems and not lacks_driver else DIST
        destination.mkdir(exist_ok=True)
        wheel = Path(shutil.move(built, destination / built.name))
    if destination != DIST:
        raise BuildError("\n".join([f"{wheel.relative_to(ROOT)} does not import:", *problems]))
    say(
        f"wrote {wheel.relative_to(ROOT)}, "
        + (f"which cannot be tried here: {problems[0]}" if problems else "which imports")
    )
    return wheel


def import_problems(wheel: Path) -> list[str]:
    with tempfile.TemporaryDirectory() as folder, zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder)
        command, variables = (
            [sys.executable, "-W", "ignore", "-c", IMPORT_CHECK],
            os.environ | {"MINDSPEED_OPS_LIB_DIR": ""},
        )
        result = subprocess.run(command, cwd=folder, env=variables, stderr=subprocess.PIPE, text=True, errors="replace")
    return (
        (result.stderr.splitlines() or [f"Python ended with status {result.returncode}"]) if result.returncode else []
    )


def pytest_arguments(given: list[str], target: Target) -> list[str]:
    """Quiet, and on every core, unless the user's own arguments say otherwise."""
    if any(word in ("-s", "--pdb", "--trace", "no:xdist", "-pno:xdist") for word in given):
        return given
    # On a chip the workers share one device.
    workers = min(max_jobs(), 4 if target.is_chip else 32)
    # A file's tests share its set-up, so it stays on one worker.
    return ["-q", f"--numprocesses={workers}", "--dist=loadfile", "--no-loadscope-reorder", *given]


def run_installed(*arguments: str | Path, strict: bool = True) -> int:
    """Runs a script, which unlike `python -m` keeps the checkout's own mindspeed_ops/ off the path."""
    return subprocess.run(
        [sys.executable, *arguments], env={"MINDSPEED_OPS_STRICT": str(int(strict)), **os.environ}
    ).returncode


def execute(command: list[str], arguments: list[str]) -> int:
    if not command:
        raise BuildError("--exec needs a command")
    environment.prepare(arguments, DEVELOPMENT)
    try:
        return subprocess.run(command, env=os.environ | {"PATH": environment.search_path()}).returncode
    except OSError as error:
        raise BuildError(f"cannot run {command[0]}: {error.strerror}") from None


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
    if options.exec is not None:
        return execute(options.exec, arguments)
    target = Target("host") if options.sanitize is not None else select_target()
    if target.is_chip:
        find_torch_npu()
    if options.test is not None and not target.native:
        raise BuildError("the tests run kernels, and the pure-Python wheel has none; use SOC_VERSION=host")
    needs_tests = options.test is not None or options.sanitize is not None
    environment.prepare(arguments, DEVELOPMENT if needs_tests else None if options.run is None else EXAMPLE)
    if options.sanitize is not None:
        # It needs the tools that have only now been installed.
        from .sanitize import run_sanitized

        return run_sanitized(options.sanitize)
    os.environ["MINDSPEED_BUILD_DEFAULT_ENV"] = json.dumps(dict(options.default_env))
    wheel = build_wheel(target)
    if options.run is not None:
        environment.install_wheel(wheel)
        return run_installed(ROOT / "examples/train_qwen3_next.py", *options.run, strict=target.native)
    if options.test is not None:
        environment.install_wheel(wheel)
        os.chdir(ROOT)
        # The workers share the cores, so a waiting thread must not spin.
        os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
        return run_installed(ROOT / "tests/run.py", *pytest_arguments(options.test, target))
    return 0


if __name__ == "__main__":
    sys.exit(main())

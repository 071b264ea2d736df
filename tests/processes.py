"""Running code in a fresh process, against the installed wheel or a copy of it."""

import os
import shutil
import socket
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import mindspeed_ops

ROOT = Path(__file__).resolve().parent.parent
INSTALLED = Path(mindspeed_ops.status().location)
TARGET = mindspeed_ops.status().target


def run(*command, env=None, cwd="/", status=0, timeout=600):
    """`env` changes this process's environment, where None removes a variable."""
    merged = {**os.environ, "ASCEND_CUSTOM_OPP_PATH": None, **(env or {})}
    merged = {name: str(value) for name, value in merged.items() if value is not None}
    result = subprocess.run(
        list(map(str, command)),
        env=merged,
        cwd=cwd,
        capture_output=True,
        text=True,
        errors="surrogateescape",
        timeout=timeout,
    )
    assert result.returncode == status, f"status {result.returncode}\n{result.stdout[-6000:]}{result.stderr[-6000:]}"
    return result


def python(*code, **options):
    return run(sys.executable, "-c", "\n".join(map(textwrap.dedent, code)), **options)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def torchrun(ranks, *command, path=(), **options):
    """On loopback, with gloo. `path` goes in front of Python's."""
    launcher = [
        "-m",
        "torch.distributed.run",
        f"--nproc-per-node={ranks}",
        "--master-addr=127.0.0.1",
        f"--master-port={free_port()}",
    ]
    paths = filter(None, [*map(str, path), os.environ.get("PYTHONPATH")])
    return run(
        sys.executable,
        *launcher,
        *command,
        env={"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": os.pathsep.join(paths)},
        **options,
    )


def copy_package(folder):
    """A whole install under `folder`, to damage. Returns the package's own folder."""
    package = folder / "mindspeed_ops"
    for source in dict.fromkeys([Path(mindspeed_ops.__file__).parent, INSTALLED]):
        shutil.copytree(source, package, dirs_exist_ok=True)
    return package


def using(package):
    return {"PYTHONPATH": package.parent, "MINDSPEED_OPS_LIB_DIR": None}


def slowly(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def spread_over(settings):
    """Each setting with each of as many shares of a suite. Without the slow ones, every test runs in one setting."""
    return [
        (setting, share) if share == index else slowly(setting, share)
        for index, setting in enumerate(settings)
        for share in range(len(settings))
    ]

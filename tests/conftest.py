import contextlib
import gc
import os
import zlib

os.environ["MINDSPEED_OPS_STRICT"] = "1"

import hypothesis
import pytest
import torch

import mindspeed_ops
from mindspeed_ops._core.operators import OPERATORS

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=120,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--vector-cores", type=int, help="tile the host target's kernels for this many cores")
    parser.addoption(
        "--share", nargs=2, type=int, metavar=("INDEX", "COUNT"), help="run share INDEX of COUNT, chosen by name"
    )
    parser.addoption("--update-counts", action="store_true", help="record the estimates' bytes and instructions anew")


def repeats_a_sibling(item):
    """Compiling takes seconds. So every operator compiles with dynamic shapes, and one of a module in every way."""
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    operator = OPERATORS.get(parameters.get("name")) if item.get_closest_marker("compiler") else None
    if operator is None or parameters.get("dynamic"):
        return False
    module = operator.function.__module__
    return operator is not next(other for other in OPERATORS.values() if other.function.__module__ == module)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    if share := config.getoption("--share"):
        items[:] = [item for item in items if zlib.crc32(item.nodeid.encode()) % share[1] == share[0]]
    for item in filter(repeats_a_sibling, items):
        item.add_marker(pytest.mark.slow)
    # The longest files go first, so that parallel workers end together.
    longest = ("test_torch_npu.py", "test_checked.py", "test_bootstrap.py", "test_build.py")
    items.sort(key=lambda item: item.path.name not in longest)


def pytest_collection_finish():
    """The modules and tests last until the end, so no later garbage collection needs to walk them."""
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def simulated_chip(request):
    cores = request.config.getoption("--vector-cores")
    with mindspeed_ops.sim.chip(vector_cores=cores) if cores else contextlib.nullcontext():
        yield


@pytest.fixture(autouse=True)
def fresh_memory_holds_nan():
    """In deterministic mode PyTorch fills what torch.empty returns, so an element that a kernel skips shows."""
    torch.manual_seed(0)
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)

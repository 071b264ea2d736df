import contextlib
import os

os.environ["MINDSPEED_OPS_STRICT"] = "1"

import hypothesis
import pytest
import torch

import mindspeed_ops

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
    parser.addoption("--update-counts", action="store_true", help="record the estimates' bytes and instructions anew")


def pytest_collection_modifyitems(items):
    """The longest files go first, so that parallel workers end together."""
    longest = ("test_torch_npu.py", "test_checked.py", "test_bootstrap.py", "test_build.py")
    items.sort(key=lambda item: item.path.name not in longest)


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

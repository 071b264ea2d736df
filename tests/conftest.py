import os

os.environ["MINDSPEED_OPS_STRICT"] = "1"

import hypothesis
import pytest
import torch

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=120,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def fresh_memory_holds_nan():
    """In deterministic mode PyTorch fills what torch.empty returns, so an element that a kernel skips shows."""
    torch.manual_seed(0)
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)

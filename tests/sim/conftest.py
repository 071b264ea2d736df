import kernel_library
import pytest
from processes import TARGET


@pytest.fixture(scope="session", autouse=True)
def host_only():
    if TARGET != "host":
        pytest.skip("only the host target has sim/")


@pytest.fixture(scope="session")
def aclnn():
    return kernel_library.load()

import signal
from pathlib import Path

import gpu
import opencl
import pytest
import standin

import dlpool

# A shell starts a background job with Ctrl-C ignored, and children would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

OPENCL = pytest.param("opencl", marks=opencl.needed)
DEVICES = [
    "host",
    *(pytest.param(name, marks=gpu.needed) for name in ("pinned", "cuda")),
    OPENCL,
    pytest.param("opencl-pinned", marks=opencl.needed),
]


def pytest_addoption(parser):
    parser.addoption("--data", type=Path, help="the folder with arrayfire/counters.csv")
    parser.addoption("--operations", type=int, default=100_000, help="the length of the stress run")
    parser.addoption("--examples", type=int, default=25, help="the tries for each argument")


@pytest.fixture
def data_folder(request):
    folder = request.config.getoption("--data")
    if folder is None or not folder.is_dir():
        pytest.skip("needs the folder of recorded data: pass --data")
    return folder


@pytest.fixture(params=DEVICES)
def device(request):
    return request.param


@pytest.fixture
def pool(device):
    """A private pool on each backend in turn."""
    return dlpool.Pool(device, debug=False)


@pytest.fixture
def host():
    return dlpool.Pool("host", debug=False)


@pytest.fixture
def cuda():
    return dlpool.Pool("cuda", debug=False)


@pytest.fixture
def pinned():
    return dlpool.Pool("pinned", debug=False)


@pytest.fixture(autouse=True)
def _no_violations():
    yield
    if standin.is_active():
        standin.clear_failures()
        assert standin.take_violations() == []

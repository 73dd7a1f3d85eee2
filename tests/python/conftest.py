import pytest
import torch
from hypothesis import HealthCheck, settings

import sparring

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--device", choices=["cpu", "cuda"], help="test on this device alone")


def pytest_collection_modifyitems(config, items):
    if config.getoption("--device") == "cpu" or not sparring.cuda_is_available():
        items[:] = [item for item in items if not item.get_closest_marker("gpu")]


def pytest_generate_tests(metafunc):
    if "device" in metafunc.fixturenames:
        chosen = metafunc.config.getoption("--device")
        available = ["cpu", "cuda"] if sparring.cuda_is_available() else ["cpu"]
        metafunc.parametrize("device", [chosen] if chosen else available, indirect=True)


@pytest.fixture
def device(request):
    """Runs a test once for each device, seeded, with that device as the default."""
    torch.manual_seed(0)
    if request.param == "cuda":
        # Freed at once, so that results and scratch memory start as NaN and not as an earlier test's right answer.
        torch.cuda.empty_cache()
        [torch.full((size,), torch.nan, device="cuda") for size in (2**17, 2**17, 2**17, 2**17, 2**25)]
    with torch.device(request.param):
        yield request.param


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)

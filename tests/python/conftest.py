import ctypes
import os
import platform
from contextlib import nullcontext
from importlib import import_module

import pytest
import torch
from hypothesis import HealthCheck, settings

import sparring

# Results and scratch memory start as NaN, and not as an earlier test's right answer.
os.environ["SPARRING_POISON"] = "1"

# glibc would map each large tensor afresh, and the page faults take longer than the references' arithmetic.
if platform.libc_ver()[0] == "glibc":
    _M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
    ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, -1)
    ctypes.CDLL(None).mallopt(_M_MMAP_MAX, 0)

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
    parser.addoption("--require-peers", action="store_true", help="fail, and do not skip, if a peer does not load")


_GLUE_FILES = (
    "pytorch",
    "cli",
    "distributed",
    "docs",
    "examples",
    "genbmm",
    "models",
    "shapes",
    "transformers",
    "peft",
)


def _is_glue(path):
    return path.name.startswith("test_") and path.stem.endswith(_GLUE_FILES)


def pytest_ignore_collect(collection_path, config):
    """These files import large libraries, which a run without them need not wait for."""
    return True if config.getoption("markexpr") == "not glue" and _is_glue(collection_path) else None


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        if _is_glue(item.path):
            item.add_marker("glue")
    if (reason := _why_no_gpu(config)) is not None:
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason=reason))


def _why_no_gpu(config):
    if config.getoption("--device") == "cpu":
        return "--device=cpu was given"
    return None if sparring.cuda_is_available() else "this build has no CUDA kernels, or PyTorch sees no GPU"


def pytest_configure(config):
    if config.getoption("--device") == "cuda" and (reason := _why_no_gpu(config)) is not None:
        raise pytest.UsageError(f"--device=cuda: {reason}")


def pytest_terminal_summary(terminalreporter, config):
    if (reason := _why_no_gpu(config)) is not None:
        terminalreporter.write_line(f"Nothing was tested on a GPU: {reason}.", yellow=True)


def pytest_generate_tests(metafunc):
    if "device" in metafunc.fixturenames:
        chosen = metafunc.config.getoption("--device")
        available = ["cpu", "cuda"] if sparring.cuda_is_available() else ["cpu"]
        metafunc.parametrize("device", [chosen] if chosen else available, indirect=True)


@pytest.fixture
def device(request):
    """Runs a test once for each device, seeded, with that device as the default."""
    torch.manual_seed(0)
    # A default device sends every PyTorch call through Python.
    with nullcontext() if request.param == "cpu" else torch.device(request.param):
        yield request.param


@pytest.fixture
def peer(request):
    """Imports a library that a test compares with. One that is built for another PyTorch fails in many ways."""

    def load(name):
        try:
            return import_module(name)
        except (ImportError, OSError, RuntimeError) as error:
            if request.config.getoption("--require-peers"):
                raise
            pytest.skip(f"{name} does not load: {error}")

    return load


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)

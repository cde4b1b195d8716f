"""With a GPU the tests run on it. Without one they run in Triton's interpreter."""

import contextlib
import gc
import os

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is imported
for variable in ("INDUCTOR_EXT_MODE", "INDUCTOR_EXT_EFFORT", "INDUCTOR_EXT_BUDGET"):
    os.environ.pop(variable, None)
if "PYTEST_XDIST_WORKER" in os.environ:  # there is one for each core
    torch.set_num_threads(1)

pytest.register_assert_rewrite("helpers")


def pytest_addoption(parser):
    parser.addoption("--problems", type=int, default=24, help="how many random problems to run")
    parser.addoption("--slow", action="store_true", help="also run the slow tests, as CI does")
    parser.addoption("--programs", default="24", help="how many random programs to run, or FIRST:END")
    parser.addoption("--sanitize", action="store_true", help="run the tests that need compute-sanitizer")


def pytest_collection_finish():
    # Compiling makes much garbage, and each full collection would walk all of torch.
    gc.freeze()
    gc.set_threshold(100_000)


def pytest_runtest_setup(item):
    if item.get_closest_marker("slow") and not item.config.getoption("slow"):
        pytest.skip("runs with --slow")
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    if item.get_closest_marker("interpreter") and torch.cuda.is_available():
        pytest.skip("needs Triton's interpreter")


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path_factory.mktemp("inductor")))
        yield


@pytest.fixture(scope="session", autouse=True)
def checked_bounds(pytestconfig):
    from helpers import bounds

    with bounds.checked() if pytestconfig.getoption("slow") else contextlib.nullcontext():
        yield


@pytest.fixture(autouse=True)
def fresh_compiler():
    from torch._inductor import config

    from inductor_ext import _failure
    from inductor_ext.report import left_out

    _failure._warned.clear()
    torch._dynamo.reset()
    torch.manual_seed(0)
    # Padding would change the problem that a test sets, on some runs and not on others.
    with config.patch(fx_graph_cache=False, shape_padding=False), left_out():
        yield


@pytest.fixture(autouse=True)
def gpu_memory_given_back():
    """The processes share one GPU, and each would keep as much of it as its largest test took."""
    yield
    if torch.cuda.memory_reserved() > 2**30:
        gc.collect()  # compiled graphs hold their example inputs in cycles
        torch.cuda.empty_cache()


@pytest.fixture
def clock(monkeypatch, tmp_path):
    from helpers.clock import scripted

    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    with scripted(monkeypatch) as clock:
        yield clock

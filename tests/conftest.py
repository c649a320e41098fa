import os
import shutil
import signal
import sys
import tempfile
from pathlib import Path

import pytest

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
sys.modules["openvino_telemetry"] = None
pytest_plugins = ["tests.support.missing_oracles"]


def pytest_addoption(parser):
    parser.addoption("--guard-pages", action="store_true", help="run all of CpuAcc's kernels between guard pages")


def pytest_configure(config):
    if not hasattr(config, "workerinput"):  # workers and subprocesses inherit the run's own code cache
        os.environ["ULNA_CACHE_DIR"] = folder = tempfile.mkdtemp(prefix="ulna-test-cache-")
        config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))
    if config.getoption("guard_pages"):
        from tests.cpu.guards import compile_guarded
        from ulna.backends.cpu import CpuAcc

        CpuAcc.compile = CpuAcc.compile_free = CpuAcc.compile_growing = compile_guarded


@pytest.fixture(autouse=True)
def no_internal_faults(request, monkeypatch):
    from tests.support.fuzzing import raise_cause
    from ulna.backends.contract import CompileFault

    if not request.node.get_closest_marker("allows_faults"):
        monkeypatch.setattr(CompileFault, "__init__", raise_cause)


@pytest.fixture(scope="session")
def shared():
    """The folder of other people's models, which the repository does not hold."""
    if not (folder := os.environ.get("ULNA_SHARED")):
        pytest.skip("set ULNA_SHARED to a folder of public models")
    return Path(folder).resolve()


@pytest.fixture
def ctrl_c():
    """Presses Ctrl-C. A shell starts its background jobs with that signal ignored, so this restores the handler."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield lambda: signal.raise_signal(signal.SIGINT)
    signal.signal(signal.SIGINT, previous)


@pytest.fixture(params=["CpuRef", "CpuAcc"])
def backend(request):
    return request.param

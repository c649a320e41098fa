import pytest
from onnx import defs

from tests.onnx.conformance import node_cases
from ulna.formats.onnx.operators.registry import NEWEST_OPSET


@pytest.fixture
def backends(backend):
    """The reference alone, or the default backends."""
    return ["CpuRef"] if backend == "CpuRef" else None


@pytest.fixture(scope="session")
def newest_onnx():
    """An older release lacks some operators, and has wrong answers in some of its cases."""
    if defs.onnx_opset_version() < NEWEST_OPSET:
        pytest.skip(f"needs a release of onnx that knows opset {NEWEST_OPSET}")


@pytest.fixture(scope="session")
def cases(newest_onnx):
    return node_cases()

import pytest

import ulna
from tests.support.commands import AWKWARD_NAME, INT8


@pytest.fixture(scope="module")
def digits():
    with ulna.load(INT8, backends=["CpuRef"]) as model:
        yield model


@pytest.fixture
def awkward(tmp_path):
    """The digit classifier, with markup for the name of its input, first layer and output."""
    from ai_edge_litert.tools import flatbuffer_utils  # here, so that only this fixture's tests need LiteRT

    model = flatbuffer_utils.read_model(str(INT8))
    graph = model.subgraphs[0]
    graph.tensors[graph.operators[0].outputs[0]].name = AWKWARD_NAME
    graph.tensors[graph.inputs[0]].name = f"{AWKWARD_NAME}*/\x1b[2J in"
    graph.tensors[graph.outputs[0]].name = f"{AWKWARD_NAME}\\\nout"
    flatbuffer_utils.write_model(model, str(path := tmp_path / "awkward.tflite"))
    return path


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path

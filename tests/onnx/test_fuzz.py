from tests.support.fuzzing import outcomes

COUNTS = {"CpuRef": 1500, "CpuAcc": 200}


def test_a_mutated_model_ends_in_a_result_or_an_error(backend):
    assert outcomes("tests.onnx.fuzz", 0, COUNTS[backend], backend)["ran"]

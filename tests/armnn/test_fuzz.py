from tests.support.fuzzing import outcomes

COUNTS = {"CpuRef": 700, "CpuAcc": 100}


def test_no_mutated_file_crashes_hangs_or_raises_anything_else(backend):
    tally = outcomes("tests.armnn.fuzz", 0, COUNTS[backend], backend)
    assert tally["ran"] and tally["refused"]

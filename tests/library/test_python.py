"""`ulna.open_library`."""

import ctypes
import os
import pickle
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import ulna
from tests.library.building import convolutions, counter, library_of
from tests.support.commands import FLOAT, INT8, complaint_of, output_of
from tests.support.tflite_models import Graph, Op, build, fed, result
from ulna.cli import main
from ulna.library.opening import Image

PICTURE = np.random.default_rng(0).integers(-128, 128, (1, 28, 28, 1), np.int8)


def test_a_library_is_used_as_a_model_is(digits):
    model = ulna.load(INT8)
    (want,) = model.run(PICTURE)
    with ulna.open_library(digits) as library:
        assert [spec.storage for spec in library.inputs] == [spec.storage for spec in model.inputs]
        by_name = library.run({model.inputs[0].name: PICTURE})
        assert np.array_equal(by_name[model.outputs[0].name], want)
        for buffer in (np.zeros_like(want), np.zeros((1, 20), np.int8)[:, ::2]):
            assert library.run(PICTURE, out=buffer)[0] is buffer and np.array_equal(buffer, want)
        for wrong, complaint in [(PICTURE[0], "batch axis"), (PICTURE[:, 1:], "--shape"), (PICTURE / 2, "quantize")]:
            with pytest.raises(ulna.InputError, match=complaint):
                library.run(wrong)
        with pytest.raises(ulna.Error, match="pickled"):
            pickle.dumps(library)
        context = library.context()
    with pytest.raises(ulna.Error, match="closed"):
        context.run(PICTURE)


def test_it_needs_only_numpy(digits):
    program = f"""
import sys, numpy
before = set(sys.modules)
import ulna
library = ulna.open_library({str(digits)!r})
library.run(library.inputs[0].quantize(numpy.zeros((1, 28, 28, 1))))
print(*(set(sys.modules) - before))"""
    modules = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout.split()
    assert {name.partition(".")[0] for name in modules} - sys.stdlib_module_names <= {"ulna", "numpy"}
    assert not [
        name
        for name in modules
        if name.startswith(("ulna.jit", "ulna.ops", "ulna.formats", "ulna.backends", "pathlib"))
    ]


def test_load_opens_no_machine_code(digits):
    with pytest.raises(ulna.ModelError, match="open_library"):
        ulna.load(digits)


def test_signatures_share_the_state_of_their_context(tmp_path):
    library = ulna.open_library(library_of(counter(), tmp_path))
    other, step = library.context(), np.float32([1, 2])
    library.run(step), library.signatures["add"].run({"x": step})
    assert library.signatures["peek"].run()["total"].tolist() == [12, 24]
    assert other.signatures["peek"].run()["total"].tolist() == [10, 20]
    library.reset()
    assert library.run(step)[0].tolist() == [11, 22]
    with pytest.raises(ulna.Error, match=r"\['add', 'peek'\]"):
        library.signatures["other"]


def test_a_signature_that_cant_be_compiled_stops_a_library_but_not_an_object(tmp_path, caplog):
    first, noise = Graph(Op("NEG", [fed([1.0])], [result()])), result()
    train = Graph(Op("SKIP_GRAM", [[2]], [noise]))
    (path := tmp_path / "m.tflite").write_bytes(build(first, train, signatures={"train": (train, {}, {"y": noise})}))
    assert "signature 'train'" in complaint_of(main, "compile", path, "-o", tmp_path / "m", "--shared")
    output_of(main, "compile", path, "-o", tmp_path / "m")
    assert "'train' is left out" in caplog.text


def test_a_fault_is_an_error_and_odd_names_stay_text(tmp_path):
    name = 'a"b\\ %s é\n'
    file = build(Op("GATHER", [[5.0, 6], fed([0], name=name)], [result()], "Gather"))
    library = ulna.open_library(library_of(file, tmp_path, name="-my model's @%s"))
    assert library.run({name: [1]})[0].tolist() == [6]
    with pytest.raises(ulna.RunError, match="index is out of range"):
        library.run([2])


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_threads_give_the_same_bits_in_contexts_and_in_a_child_and_end_with_the_library(tmp_path):
    graph = convolutions(size=96)
    path, (want,) = library_of(build(graph), tmp_path), ulna.load(build(graph), threads=1).run(*graph.arrays)

    def agrees(context):
        return all(np.array_equal(context.run(*graph.arrays)[0], want) for _ in range(5))

    before = set(os.listdir("/proc/self/task"))
    library = ulna.open_library(path, threads=3)
    assert len(set(os.listdir("/proc/self/task")) - before) == 2
    with ThreadPoolExecutor(3) as callers:
        assert all(callers.map(agrees, [library, library, library.context()]))
    if not (child := os.fork()):
        is_right = agrees(library)
        library.close()
        os._exit(not is_right)
    assert os.waitpid(child, 0)[1] == 0
    library.close()
    assert str(path) not in Path("/proc/self/maps").read_text()


class HeapUse(ctypes.Structure):
    """glibc's `struct mallinfo2`."""

    _fields_ = (("before", ctypes.c_size_t * 7), ("allocated", ctypes.c_size_t), ("after", ctypes.c_size_t * 2))


def test_threads_that_have_slept_leave_no_memory_behind(tmp_path):
    if not (heap_use := getattr(ctypes.CDLL(None), "mallinfo2", None)):
        pytest.skip("needs glibc 2.33")
    heap_use.restype = HeapUse
    image, growth = Image(str(library_of(build(convolutions()), tmp_path))), []
    for _ in range(100):
        before = heap_use().allocated
        threads = image.descriptor.start_threads(2)
        time.sleep(0.003)
        image.descriptor.stop_threads(threads)
        growth.append(heap_use().allocated - before)
    assert statistics.median(growth) == 0


def test_a_replaced_file_is_opened_anew_while_the_old_one_runs_on(digits, tmp_path):
    (path := tmp_path / "libm.so").write_bytes(digits.read_bytes())
    old = ulna.open_library(path)
    new = ulna.open_library(library_of(FLOAT, tmp_path))
    assert (old.run(PICTURE)[0].dtype, new.run(PICTURE / 128)[0].dtype) == (np.int8, np.float32)


def test_an_input_that_picks_a_size_can_be_fixed(tmp_path):
    file = build(Op("TILE", [fed([1.0, 2], name="x"), fed([3], name="times")], [result()], "Tile"))
    (path := tmp_path / "m.tflite").write_bytes(file)
    command = ["compile", path, "-o", tmp_path / "m", "--shared"]
    assert "input 'times' only picks a branch or a size" in complaint_of(main, *command)
    for wrong, complaint in [
        ("times", "NAME=VALUE"),
        ("n=2", "inputs are"),
        ("times=1.5", "int32"),
        ("times=1,2", "shape"),
    ]:
        assert complaint in complaint_of(main, *command, "--fix", wrong)
    assert "workspace" in output_of(main, *command, "--fix", "times=2")
    assert ulna.open_library(tmp_path / "libm.so").run([4.0, 5])[0].tolist() == [4, 5, 4, 5]

"""GpuAcc as users meet it: placement, errors, caches, tuning and profiles."""

import json
import multiprocessing
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

import ulna
from tests.support.graphs import graph_of, model_of, tensor
from tests.support.oracles import assert_whole_model_agrees
from tests.support.systems import needs_posix
from ulna import ops
from ulna.backends.contract import Options
from ulna.backends.opencl import GpuAcc
from ulna.backends.opencl.kernel import Target
from ulna.backends.opencl.schedule import Schedule

cl = pytest.importorskip("pyopencl")
pytestmark = pytest.mark.usefixtures("opencl")

KIND = tensor((40, 64))
X = np.random.default_rng(0).standard_normal(KIND.shape).astype(np.float32)
WEIGHTS = np.random.default_rng(1).standard_normal((64, 64)).astype(np.float32) / 8
EXPECTED = np.maximum(X @ WEIGHTS, 0)


def dense(b, x):
    return b.clamp(b.matmul(x, ops.constant(WEIGHTS)), 0)


def load_dense(**own):
    return model_of(dense, KIND, backends=["GpuAcc"], backend_options={"GpuAcc": own})


def assert_right(model):
    np.testing.assert_allclose(model.run(X)[0], EXPECTED, atol=1e-5)


def test_the_placement_names_the_device():
    (placement,) = load_dense().placement
    assert placement.backend == "GpuAcc"
    assert placement.device.startswith(("OpenCL GPU", "OpenCL CPU"))
    assert placement.device in str(placement)


def test_a_gpu_is_preferred(monkeypatch):
    from ulna.backends.opencl import device

    def fake(name, kind, version="OpenCL 1.2 x", rounding=cl.device_fp_config.ROUND_TO_NEAREST):
        abilities = dict.fromkeys(("available", "compiler_available", "endian_little"), True)
        abilities["single_fp_config"] = rounding | cl.device_fp_config.INF_NAN
        platform = SimpleNamespace(name="Vendor")
        return SimpleNamespace(
            name=name, type=kind, version=version, profile="FULL_PROFILE", platform=platform, **abilities
        )

    cpu, gpu = fake("Cortex", cl.device_type.CPU), fake("Mali", cl.device_type.GPU)
    old = fake("Old", cl.device_type.GPU, "OpenCL 1.1 x")
    truncating = fake("Small", cl.device_type.GPU, rounding=cl.device_fp_config.ROUND_TO_ZERO)
    monkeypatch.setattr(device, "_installed", lambda: [cpu, old, truncating, gpu])
    assert device.choose() is gpu
    assert device.choose("cpu") is cpu
    with pytest.raises(ulna.Error, match=r"no OpenCL device matches 'adreno'.*Mali"):
        device.choose("adreno")
    monkeypatch.setattr(device, "_installed", list)
    (placement,) = model_of(dense, KIND, backends=["GpuAcc", "CpuRef"]).placement
    assert "pocl-opencl-icd" in placement.refusals["GpuAcc"]


def test_a_model_split_over_three_backends():
    def body(b, x):
        y = b.apply(ops.CumSum(1), dense(b, x))
        y = b.apply(ops.Host("sort", lambda y: [np.sort(-y)], (y.type,)), y)
        return dense(b, b.add(y, x))

    model = model_of(body, KIND, backends=["GpuAcc", "CpuAcc", "CpuRef"])
    assert [placement.backend for placement in model.placement] == ["GpuAcc", "CpuAcc", "CpuRef"]
    expected = np.maximum((np.sort(-EXPECTED.cumsum(1)) + X) @ WEIGHTS, 0)
    np.testing.assert_allclose(model.run(X)[0], expected, atol=1e-3)


def test_faults_name_their_layer_and_spoil_no_later_run():
    def body(b, x, indices, divisors):
        return b.div(b.gather(x, indices, 0), divisors)

    kind = tensor([2], np.int64)
    model = model_of(body, kind, kind, kind, backends=["GpuAcc"])
    for indices in ([0, 2], [-3, 0], [2**32, 0]):
        with pytest.raises(ulna.Error, match=r"'layer' \(Gather\): an index is out of range"):
            model.run(*np.array([[6, 8], indices, [1, 1]]))
    with pytest.raises(ulna.Error, match=r"'layer' \(div\): integer division by zero"):
        model.run(*np.array([[6, 8], [0, 0], [1, 0]]))
    assert model.run(*np.array([[6, 8], [-1, 0], [2, 3]]))[0].tolist() == [4, 2]


def test_threads_and_contexts_keep_their_results_apart():
    model = load_dense()
    runners = [model, model, model.context(), model.context()]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda i: runners[i % 4].run(X * i)[0], range(1, 40)))
    for i, y in enumerate(results, start=1):
        np.testing.assert_allclose(y / i, EXPECTED, atol=1e-5)


@needs_posix("fork")
def test_a_forked_child_gets_an_error_and_not_a_hang():
    model = load_dense()

    def child():
        with pytest.raises(ulna.Error, match="fork"):
            model.run(X)
        assert_right(model_of(dense, KIND, backends=["GpuAcc", "CpuRef"]))

    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join(30)
    assert process.exitcode == 0


def test_binaries_are_cached_and_a_damaged_one_is_rebuilt(tmp_path, monkeypatch):
    monkeypatch.setenv("ULNA_CACHE_DIR", str(tmp_path))
    from_source, program = [], cl.Program
    monkeypatch.setattr(cl, "Program", lambda *a: from_source.append(isinstance(a[1], str)) or program(*a))
    assert_right(load_dense())
    assert_right(load_dense())
    (entry,) = tmp_path.glob("opencl-*")
    entry.write_bytes(entry.read_bytes()[:-10])
    assert_right(load_dense())
    assert from_source == [True, False, True]


def test_tuning_is_saved_and_used(tmp_path, monkeypatch):
    file = tmp_path / "tuning.json"
    file.write_text('{"another device": {"kernel": 8}}')
    assert_right(load_dense(tuning_level=2, tuning_file=file))
    saved = json.loads(file.read_text())
    assert saved.pop("another device") == {"kernel": 8}
    ((device, sizes),) = saved.items()
    ((kernel, size),) = sizes.items()
    assert kernel.startswith("matmul")
    assert 16 <= size <= 256

    file.write_text(json.dumps({device: {kernel: 7}}))
    groups, launch = [], cl.enqueue_nd_range_kernel
    monkeypatch.setattr(cl, "enqueue_nd_range_kernel", lambda *a: groups.append(a[3]) or launch(*a))
    assert_right(load_dense(tuning_file=file))
    assert groups == [(7,)]


@pytest.mark.parametrize("contents", [b"\x00\xff", b"[1]", b'{"a": 1}', b'{"a": {"b": -4}}'])
def test_a_foreign_tuning_file_is_refused_and_left_alone(tmp_path, contents):
    file = tmp_path / "notes"
    file.write_bytes(contents)
    with pytest.raises(ulna.Error, match="not one of Ulna's tuning files"):
        load_dense(tuning_level=1, tuning_file=file)
    assert file.read_bytes() == contents


@pytest.mark.parametrize("own", [{"tuning_level": 4}, {"tuning": 1}, {"tuning_file": 3}, {"tuning_file": "missing"}])
def test_bad_options(own):
    with pytest.raises(ulna.Error, match="tuning"):
        load_dense(**own)


def test_profiles_hold_event_times_on_the_host_clock():
    executable = GpuAcc(Options()).compile(graph_of(lambda b, x: dense(b, dense(b, x)), KIND))
    before = time.perf_counter()
    _, (first, second) = executable.profile([X])
    assert before <= first.start < first.end <= second.start < second.end <= time.perf_counter()
    assert (first.kernel, first.layers, first.macs) == ("matmul", ("layer",), 40 * 64 * 64)


def test_layers_share_kernels_and_memory_and_leave_no_names_in_the_source():
    def body(b, x):
        b.layers, x.name = ("*/ secret",), "secret"
        for _ in range(6):
            x = dense(b, x)
        return x

    schedule = Schedule(graph_of(body, KIND), GpuAcc(Options()).target, "offset-packing")
    assert len(schedule.steps) == 6
    assert schedule.source.count("__kernel") == 1
    assert schedule.arena_bytes == 2 * KIND.nbytes
    assert "secret" not in schedule.source


def test_a_graph_of_too_many_kernels_goes_to_the_next_backend(monkeypatch):
    monkeypatch.setattr("ulna.backends.opencl.schedule.MAX_STEPS", 1)
    (placement,) = model_of(lambda b, x: dense(b, dense(b, x)), KIND, backends=["GpuAcc", "CpuRef"]).placement
    assert placement.backend == "CpuRef"
    assert "kernel launches" in placement.refusals["GpuAcc"]


class Minimal(GpuAcc):
    """A device with no more than OpenCL promises."""

    def __init__(self, options):
        super().__init__(options)
        self.target = Target()


def test_a_kernel_of_too_many_arguments_goes_to_the_next_backend():
    def body(b, x, *others):
        for condition, other in zip(others[:32], others[32:], strict=True):
            x = b.select(condition, x, other)
        return x

    model = model_of(body, KIND, *[tensor(KIND.shape, bool)] * 32, *[KIND] * 32, backends=[Minimal, "CpuRef"])
    assert "1024 bytes" in model.placement[0].refusals["GpuAcc"]


def test_an_inexact_quotient_is_not_floored():
    model = model_of(lambda b, x, y: b.map("floor_div", x, y), KIND, KIND, backends=[Minimal, "CpuRef"])
    assert "inexact" in model.placement[0].refusals["GpuAcc"]


CLASSIFIERS = [
    *(f"{name}_int8" for name in ("kws", "vww", "resnet8", "ad", "mobilenet_v2_224")),
    *(f"{name}_uint8" for name in ("mobilenet_v1_075_192", "mobilenet_v2_224")),
    *(f"{name}_float" for name in ("vww", "resnet8", "ad")),
]


@pytest.mark.slow
@pytest.mark.parametrize("name", CLASSIFIERS)
def test_classifiers_agree_with_litert(shared, name):
    path = shared / "models" / f"{name}.tflite"
    assert_whole_model_agrees(path, ulna.load(path, backends=["GpuAcc"]).run)

import copy
import json
import re
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import pyarmnn as ann
import ulna
from tests.armnn.files import written
from tests.network.cases import Maker

PROGRAMS = Path(__file__).with_name("programs")
NUMBER = re.compile(r"-?\d+\.?\d*(?:e[-+]\d+)?")


@pytest.fixture
def compare(capsys, monkeypatch):
    """Runs a program here and on the real PyArmNN. The lines that match `pattern` must agree, numbers nearly."""
    if sys.platform != "linux" or not Path("/usr/lib/python3/dist-packages/pyarmnn").is_dir():
        pytest.skip("needs Debian's python3-pyarmnn and libarmnn-cpuref-backend22")

    def run(program, *arguments, pattern=""):
        command = [str(item) for item in (program, *arguments)]
        real = subprocess.run(["/usr/bin/python3", "-I", *command], capture_output=True, text=True, check=True).stdout
        monkeypatch.setattr(sys, "argv", command)
        runpy.run_path(command[0], run_name="__main__")
        printed = re.sub(r"IsConstant: \d, ", "", capsys.readouterr().out)  # Debian's 20.08 has no such flag
        ours, theirs = ([x for x in text.splitlines() if re.match(pattern, x)] for text in (printed, real))
        assert ours and [NUMBER.sub("#", line) for line in ours] == [NUMBER.sub("#", line) for line in theirs]
        for mine, expected in zip(ours, theirs, strict=True):
            assert [*map(float, NUMBER.findall(mine))] == pytest.approx(
                [*map(float, NUMBER.findall(expected))], 1e-4, 1e-6
            )

    return run


@pytest.mark.parametrize("name", ["build_layers", "helpers"])
def test_a_program_prints_what_it_does_on_the_real_pyarmnn(compare, name):
    compare(PROGRAMS / f"{name}.py")


def test_the_tflite_parser_gives_the_real_bindings_and_results(compare, shared):
    compare(PROGRAMS / "parse_and_run.py", shared / "models/resnet8_float.tflite")


def test_other_peoples_programs_run_unchanged(compare, shared, tmp_path):
    programs, model = shared / "armnn/programs", shared / "models/vww_float.tflite"
    compare(programs / "pyarmnn_builder.py", pattern="output")
    np.save(tmp_path / "x.npy", np.random.default_rng(0).random((1, 96, 96, 3), np.float32))
    compare(programs / "pyarmnn_user.py", model, tmp_path / "x.npy", tmp_path / "y.npz")


def load(network, options=None, backends=("CpuAcc", "CpuRef")):
    runtime = ann.IRuntime(ann.CreationOptions())
    optimized, messages = ann.Optimize(network, [*map(ann.BackendId, backends)], runtime.GetDeviceSpec(), options)
    return runtime, runtime.LoadNetwork(optimized)[0], optimized, messages


def infer(runtime, net_id, *arrays):
    bindings = [(i, runtime.GetInputTensorInfo(net_id, i)) for i in range(len(arrays))]
    outputs = ann.make_output_tensors([(0, runtime.GetOutputTensorInfo(net_id, 0))])
    runtime.EnqueueWorkload(net_id, ann.make_input_tensors(bindings, arrays), outputs)
    return ann.workload_tensors_to_ndarray(outputs)[0]


def info(*shape):
    return ann.TensorInfo(ann.TensorShape(shape), ann.DataType_Float32, 0.0, 0, True)


def dense(columns=2):
    """A FullyConnected layer whose weights are an input, as in Arm NN 23.08."""
    network, weights = ann.INetwork(), np.arange(3 * columns, dtype=np.float32).reshape(3, columns)
    layer = network.AddFullyConnectedLayer(ann.FullyConnectedDescriptor(), name="dense")
    sources = network.AddInputLayer(0), network.AddConstantLayer(ann.ConstTensor(info(3, columns), weights))
    for number, (source, kind) in enumerate(zip(sources, (info(1, 3), info(3, columns)), strict=True)):
        source.GetOutputSlot(0).SetTensorInfo(kind)
        source.GetOutputSlot(0).Connect(layer.GetInputSlot(number))
    layer.GetOutputSlot(0).SetTensorInfo(info(1, columns))
    layer.GetOutputSlot(0).Connect(network.AddOutputLayer(0).GetInputSlot(0))
    return network


ONES = np.ones(3, np.float32)


@pytest.mark.parametrize("columns", [2, 20_000])
def test_weights_may_be_inputs_and_outputs_of_any_size_arrive(columns):
    y = infer(*load(dense(columns))[:2], ONES)
    np.testing.assert_array_equal(y, [3 * np.arange(columns) + 3 * columns])


def test_the_deserializer_finds_bindings_by_name(tmp_path):
    m, parser = Maker("conv2d uint8"), ann.IDeserializer()
    (tmp_path / "m.armnn").write_bytes(written(m.net))
    network = parser.CreateNetworkFromBinary(str(tmp_path / "m.armnn"))
    number, kind = parser.GetNetworkInputBindingInfo(0, "x0")
    assert (number, kind.GetDataType(), kind.GetQuantizationOffset()) == (0, ann.DataType_QAsymmU8, 120)
    np.testing.assert_array_equal(infer(*load(network)[:2], *m.arrays), ulna.load(m.net).run(*m.arrays)[0])
    with pytest.raises(RuntimeError, match=r"Possible outputs are: \['y0'\]"):
        parser.GetNetworkOutputBindingInfo(0, "y")
    with pytest.raises(RuntimeError, match="reads tflite files"):
        ann.ITfLiteParser().CreateNetworkFromBinaryFile(str(tmp_path / "m.armnn"))


@pytest.mark.parametrize(("shapes", "batch"), [(None, 1), ({"x": ann.TensorShape((2, 3))}, 2)])
def test_the_onnx_parser_pins_a_free_batch(tmp_path, shapes, batch):
    text = '<ir_version: 8, opset_import: ["": 13]> g (float[n, 3] x) => (float[n, 3] y) { y = Neg(x) }'
    onnx.save(onnx.parser.parse_model(text), tmp_path / "m.onnx")
    parser = ann.IOnnxParser()
    network = parser.CreateNetworkFromBinaryFile(str(tmp_path / "m.onnx"), shapes)
    assert list(parser.GetNetworkOutputBindingInfo("y")[1].GetShape()) == [batch, 3]
    assert infer(*load(network)[:2], np.tile(ONES, batch)).tolist() == [[-1] * 3] * batch


def test_the_profiler_records_runs_while_it_is_on(backend):
    runtime, net_id, *_ = load(dense(), backends=[backend])
    profiler = runtime.GetProfiler(net_id)
    for enabled in (False, True, True, False):
        profiler.EnableProfiling(enabled)
        assert infer(runtime, net_id, ONES).tolist() == [[6, 9]]
    data = ann.get_profiling_data(profiler)
    assert len(data.inference_data["execution_time"]) == 2
    assert {workload["backend"] for workload in data.per_workload_execution_data.values()} == {backend}
    assert "inference_measurements_#1" in json.loads(profiler.as_json())["ArmNN"]
    assert profiler.event_log().count("EnqueueWorkload") == 3


def test_options_are_honoured_or_named(capsys, tmp_path):
    own = ann.BackendOptions(ann.BackendId("CpuRef"))
    own.AddOption(ann.BackendOption("NumberOfThreads", 1))
    own.AddOption(ann.BackendOption("SveEnabled", 2))
    options = ann.OptimizerOptions(False, True, False, ann.ShapeInferenceMethod_ValidateOnly, False, [own], False)
    runtime, net_id, optimized, (message,) = load(dense(), options, ["CpuRef"])
    infer(runtime, net_id, ONES)
    line = json.loads(capsys.readouterr().out)
    assert "SveEnabled" in message and (line["layerName"], line["data"]) == ("dense", [[6, 9]])
    optimized.SerializeToDot(str(tmp_path / "graph"))
    assert "on CpuRef" in (tmp_path / "graph").read_text()


def test_wrong_tensors_and_loose_slots_are_runtime_errors():
    runtime, net_id, *_ = load(network := dense())
    good, short = ([(0, ann.ConstTensor(info(n), ONES[:n]))] for n in (3, 2))
    with pytest.raises(RuntimeError, match=r"input 0 is float32 \[1, 3\], not float32 \[2\]"):
        runtime.EnqueueWorkload(net_id, short, [(0, ann.Tensor(info(1, 2)))])
    with pytest.raises(RuntimeError, match=r"output tensors have the ids \[7\]"):
        runtime.EnqueueWorkload(net_id, good, [(7, ann.Tensor(info(1, 2)))])
    network.AddFloorLayer("loose")
    with pytest.raises(RuntimeError, match="input 0 of layer 'loose' is not connected"):
        load(network)


def test_a_tensor_has_an_info_and_memory_of_its_own():
    info, array = ann.TensorInfo(ann.TensorShape((2, 3)), ann.DataType_Float32), np.ones(1, np.float32)
    tensor = ann.Tensor(info, array)
    twin = copy.copy(tensor)
    info.GetShape()[0] = 5
    twin.GetInfo().SetConstant()
    assert (tensor.get_memory_area().size, tensor.GetNumElements(), tensor.GetInfo().IsConstant()) == (6, 6, False)
    assert twin.get_memory_area() is tensor.get_memory_area() and ann.Tensor().get_memory_area() is None


def test_descriptors_read_back_as_lists_and_refuse_what_is_no_size():
    descriptor = ann.SpaceToBatchNdDescriptor((2, 3), [[0, 1], [1, 0]])
    assert (descriptor.m_BlockShape, descriptor.m_PadList) == ([2, 3], [(0, 1), (1, 0)])
    assert ann.SplitterDescriptor(2, 2) == ann.SplitterDescriptor(2, 2) != ann.SplitterDescriptor(3, 2)
    for wrong in ([-1], [1.5], ["one"]):
        with pytest.raises(TypeError, match="m_BlockShape"):
            descriptor.m_BlockShape = wrong
    with pytest.raises(RuntimeError, match="differ only"):
        ann.CreateDescriptorForConcatenation([ann.TensorShape((1, 2)), ann.TensorShape((3, 4))], 0)
    with pytest.raises(ValueError, match="index"):
        ann.PermutationVector((1, 0))[2]

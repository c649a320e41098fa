import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

import ulna
from tests.support.commands import FLOAT, INT8, SEVEN, complaint_of, output_of
from tests.support.onnx_models import written
from tests.support.oracles import reference_outputs
from ulna import tools
from ulna.dropin import armnn_converter
from ulna.dropin.armnn_options import REFUSED
from ulna.dropin.execute_network import main

TWO_BY_TWO = (
    "g (float[n, 2] a, float[n, 2] b) => (float[n, 2] less, bool[n, 2] more) { less = Sub(a, b)  more = Greater(a, b) }"
)


@pytest.fixture
def seven(here, digits):
    (x,) = tools.read_inputs(digits, SEVEN).arrays
    Path("stored.txt").write_text("\r\n".join(map(str, x.ravel())))
    np.savetxt("real.txt", digits.inputs[0].dequantize(x).reshape(28, 28), delimiter=",")
    return x


@pytest.fixture
def pair(here):
    Path("m.onnx").write_bytes(written(TWO_BY_TWO).data)
    Path("a.txt").write_text("1:2,3\t4")
    Path("b.txt").write_text("0.5 2 3 8\n")
    return ["-m", "m.onnx", "-c", "CpuAcc", "-c", "CpuRef", "-s", "2,2:2,2"]


def test_the_lines_that_it_prints(seven, backend):
    lines = output_of(main, "-m", INT8, "-c", backend, "-d", "stored.txt").splitlines()
    assert lines[:7] == [
        "===== Network Info =====",
        "Inputs in order:",
        "image, [1,28,28,1], QAsymmS8 Quantization Offset: 0 Quantization scale: 0.00784314",
        "Outputs in order:",
        "scores, [1,10], QAsymmS8 Quantization Offset: -128 Quantization scale: 0.00390625",
        "",
        "scores: " + "".join(f"{y} " for y in reference_outputs(INT8, seven)[0].ravel()),
    ]
    assert re.fullmatch(r"Info: Inference time: \d+\.\d\d ms", lines[7])


def test_quantizing_and_dequantizing(seven):
    assert " 0.000000 0.996094 0.000000 " in output_of(main, "-m", INT8, "-c", "CpuRef", "-d", "real.txt", "-q", "-l")
    assert "with -q" in complaint_of(main, "-m", INT8, "-c", "CpuRef", "-d", "real.txt")


def test_names_set_the_order_and_quiet_runs_still_write(pair):
    shown = output_of(main, *pair, "-i", "b,a", "-d", "b.txt,a.txt", "-o", "more,less", "-w", "1.txt,2.txt", "-N")
    assert "less: " not in shown
    assert Path("1.txt").read_text() == "more, Boolean : 1 0 0 0 "
    assert Path("2.txt").read_text() == "less, Float32 : 0.5 0.0 0.0 -4.0 "


@pytest.mark.parametrize("manner", [[], ["-R"], ["-n"], ["-P", 2], ["-e"]])
def test_sets_of_inputs_take_turns(pair, manner):
    shown = output_of(main, *pair, "-d", "a.txt,b.txt,b.txt,a.txt", "-I", 3, "-o", "less", "-w", "1,2", *manner)
    assert re.findall(r"^less: (\S+)", shown, re.MULTILINE) == ["0.500000", "-0.500000", "0.500000"]
    assert Path("2").read_text().startswith("less, Float32 : -0.5 ") and shown.count("Inference time") == 3


def test_comparisons(seven):
    run = ["-m", FLOAT, "-c", "CpuRef", "-N"]
    output_of(main, *run, "-d", "real.txt", "-w", "y.txt")
    assert output_of(main, *run, "-d", "real.txt", "-C", "y.txt", "-B", "CpuRef").count("square error: 0\n") == 2
    assert re.search(r"Byte level root mean square error: [1-9]", output_of(main, *run, "-C", "y.txt"))


def test_profile_debug_lines_and_drawing(here, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(here))
    run = ["-m", shutil.copy(INT8, "m.tflite"), "-c", "CpuRef"]
    shown = output_of(main, *run, "-e", "-I", 2)
    assert "inference_measurements" in " ".join(json.loads(shown[shown.index("{") :])["ArmNN"])
    lines = [json.loads(line) for line in output_of(main, *run, "-p", "-F", "-v").splitlines() if line.startswith("{")]
    assert (lines[0]["layerName"], lines[0]["shape"]) == ("conv1", [1, 14, 14, 16])
    assert np.load(next(here.glob("ArmNN*/0_conv1.npy"))).tolist() == lines[0]["data"]
    assert "digraph" in Path("m.dot").read_text()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["-r", "0.00001"], "over the threshold"),
        (["-d", "a.txt"], "not a multiple of the 2 inputs"),
        (["-d", "a.txt,m.onnx"], "m.onnx"),
        (["-d", "a.txt,b.txt", "-w", "a.txt,c.txt"], "being read"),
        (["-i", "a"], "need as many shapes, not 2"),
        (["-o", "most"], "don't match"),
        (["-x", "1"], "only subgraph 0"),
        (["-T", "tflite"], "never calls another engine"),
        (["--tuning-level", "1"], "GpuAcc"),
        (["--fp16-turbo-mode", "--bf16-turbo-mode"], "both fp16 and bf16"),
    ],
)
def test_mistakes(pair, flags, message):
    assert message in complaint_of(main, *pair, *flags)


def test_no_flag_is_ignored(pair):
    refused = [option for option in main.params if option.opts[-1][2:] in REFUSED]
    assert len(refused) == 12
    for option in refused:
        name = option.opts[-1]
        assert REFUSED[name[2:]] in complaint_of(main, *pair, name, *([] if option.is_flag else ["1"]))
    assert "--infer-output-shape is not needed" in output_of(main, *pair, "--infer-output-shape")
    assert "-d names 2 sets of files" in output_of(main, *pair, "-d", "a.txt,b.txt,b.txt,a.txt")


def test_the_converter(pair):
    flags = ["-m", "m.onnx", "-i", "b", "-s", "1,2", "-i", "a", "-s", "3,2", "-p", "out.bin"]
    output_of(armnn_converter.main, "-f", "onnx-binary", *flags, "-o", "less", "-o", "more")
    result = ulna.load("out.bin").run(np.ones((3, 2), np.float32), np.float32([[1, 3]]))
    assert result["less"].tolist() == [[0, -2]] * 3
    assert "not tflite-binary" in complaint_of(armnn_converter.main, "-f", "tflite-binary", *flags)
    assert "no output named 'most'" in complaint_of(armnn_converter.main, *flags, "-o", "most")

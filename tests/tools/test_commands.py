import json
import shutil
import subprocess
import sys

import numpy as np
import pytest

import ulna
from tests.support.commands import AWKWARD_NAME, FLOAT, INT8, SAMPLES, SEVEN, complaint_of, output_of
from tests.support.onnx_models import single, written
from tests.support.oracles import assert_whole_model_agrees, reference_outputs
from ulna import tools
from ulna.cli import main


def json_of(*arguments):
    return json.loads(output_of(main, *arguments, "--json"))


@pytest.mark.parametrize("path", [INT8, FLOAT])
def test_the_example_reads_its_seven(path, backend):
    assert output_of(main, "run", path, SEVEN, "--backends", backend).splitlines()[2].split()[1:] == ["7", "seven"]
    assert_whole_model_agrees(path, ulna.load(path, backends=[backend]).run, count=20)


@pytest.mark.parametrize("name", ["mobilenet_v2_224_int8", "mobilenet_v2_224_uint8", "mobilenet_v1_075_192_uint8"])
def test_mobilenets_see_a_macaw(shared, name):
    models = shared / "models"
    report = json_of(
        "run", models / f"{name}.tflite", models / "parrot.jpg", "--labels", models / "imagenet_labels.txt"
    )
    best = report["outputs"][0]["top"][0][0]
    assert best["label"] == "macaw" and best["score"] > 0.8


def test_run_saves_outputs_and_takes_a_batch(here):
    x = np.random.default_rng(0).uniform(-1, 1, (3, 28, 28, 1)).astype(np.float32)
    np.save("x.npy", x)
    assert "item 2" in output_of(main, "run", FLOAT, "x.npy", "-o", "y.npz")
    np.testing.assert_allclose(np.load("y.npz")["scores"], reference_outputs(FLOAT, x)[0], atol=1e-5)


def test_run_takes_several_pictures_in_turn():
    reports = json_of("run", INT8, SAMPLES / "two" / "0.png", SEVEN)
    assert [report["outputs"][0]["top"][0][0]["label"] for report in reports] == ["two", "seven"]


def test_inputs_by_name(here):
    (here / "m.onnx").write_bytes(single("Div", np.float32([0, 0]), np.float32([0, 0])).data)
    (here / "a.txt").write_text("6 1")
    (here / "b.txt").write_text("2 0")
    assert json_of("run", "m.onnx", "x1=b.txt", "x0=a.txt")["outputs"][0]["values"] == [3, "inf"]


def test_inspect(backend):
    report = json_of("inspect", INT8, "--backends", backend, "--shape", "2,28,28,1")
    assert report["inputs"][0]["shape"] == [2, 28, 28, 1] and report["outputs"][0]["scales"] == [1 / 256]
    assert report["operators"] == {"CONV_2D": 4, "RESHAPE": 1, "FULLY_CONNECTED": 1, "SOFTMAX": 1}
    assert report["layers"][0]["macs"] == 2 * 14 * 14 * 16 * 25 and report["layers"][0]["backends"] == [backend]
    assert report["macs"] == sum(layer["macs"] for layer in report["layers"])
    assert report["memory"]["weights"] > 30_000


def test_inspect_says_why_a_layer_falls_back(here):
    model = written("g (float[2] x) => (int64[1, n] y) { y = NonZero(x) }")
    (here / "m.onnx").write_bytes(model.data)
    assert "CpuRef; not CpuAcc: " in output_of(main, "inspect", "m.onnx")


def test_a_model_with_free_sizes_asks_for_a_shape(here):
    (here / "m.onnx").write_bytes(written("g (float[n, m] x) => (float[n, m] y) { y = Relu(x) }").data)
    assert "1 Relu" in output_of(main, "inspect", "m.onnx")
    assert "--shape" in complaint_of(main, "bench", "m.onnx")
    timing = json_of("bench", "m.onnx", "--shape", "x=2x3", "--runs", 7, "--seconds", 0)
    assert timing["runs"] == 7 and 0 < timing["min"] <= timing["p50"] <= timing["p99"]


def test_convert_keeps_the_answers(here, digits):
    output_of(main, "convert", INT8, "digits.armnn")
    x = tools.read_inputs(digits, SEVEN).arrays
    np.testing.assert_array_equal(ulna.load("digits.armnn", backends=["CpuRef"]).run(*x)[0], digits.run(*x)[0])


@pytest.mark.parametrize("view", [[], ["--as-imported"]])
def test_a_name_stays_text_in_a_drawing(here, awkward, view):
    if not shutil.which("dot"):
        pytest.skip("needs Graphviz")
    output_of(main, "convert", awkward, "m.dot", *view)
    drawn = subprocess.run(["dot", "-Tsvg", "m.dot"], capture_output=True, text=True, check=True).stdout
    assert "&lt;/script&gt;&quot;{x}</text>" in drawn


def test_a_name_stays_text_in_a_c_header(here, awkward):
    output_of(main, "compile", awkward, "-o", "digits")
    assert (here / "digits.o").stat().st_size > 30_000
    if sys.platform == "win32" or not shutil.which("cc"):  # on Windows the object is for MSVC, which `cc` is not
        pytest.skip("needs a POSIX C compiler")
    (here / "main.c").write_text('#include "digits.h"\nint main(void) { return 0; }\n')
    subprocess.run(["cc", "-Wall", "-Werror", "main.c", "digits.o"], check=True)


def test_a_name_stays_text_in_the_terminal(awkward):
    shown = output_of(main, "inspect", awkward)
    assert f"{AWKWARD_NAME}*/\\x1b[2J in" in shown and f"\n{AWKWARD_NAME} " in shown


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "absent.tflite", SEVEN], "does not exist"),
        (["run", SEVEN, INT8], "not a TFLite, ONNX or Arm NN model"),
        (["run", INT8, "absent.png"], "absent.png can't be read"),
        (["run", INT8, SAMPLES], "can't be read"),
        (["run", INT8, f"picture={SEVEN}"], "no input named 'picture'"),
        (["run", INT8, SEVEN, "--backends", "Npu"], "Npu"),
        (["run", INT8, SEVEN, "--mean", "dark"], "'dark' is not like"),
        (["run", INT8, SEVEN, "--labels", SEVEN], "not UTF-8"),
        (["run", INT8, SEVEN, "-o", "absent/y.npz"], "can't be written"),
        (["bench", INT8, "--shape", "1,28"], "doesn't suit input 'image'"),
        (["bench", INT8, "--shape", "wide"], "is not like"),
        (["convert", INT8, "m.onnx"], "must end in one of"),
        (["convert", "copy.armnn", "copy.armnn"], "being read"),
        (["compile", INT8, "-o", "my-model"], "prefix of C names"),
        (["compile", INT8, "-o", "m", "--target", "z80"], "z80"),
        (["compare", INT8, "-b", "CpuAcc,z80"], "z80"),
        (["compare", INT8, "-b", "fp16,int8"], "names fp16 and int8"),
        (["compare", INT8, "-a", "CpuRef,avx2"], "but not CpuAcc"),
        (["run", INT8, SEVEN, SEVEN, "-o", "y.npz"], "saves one run"),
        (["eval", INT8, "."], "a folder for each class"),
    ],
)
def test_a_mistake_gets_a_short_message_and_writes_nothing(here, arguments, message):
    shutil.copy(INT8, "copy.armnn")
    complaint = complaint_of(main, *arguments)
    assert message in complaint and complaint.count("\n") <= 4
    assert [path.name for path in here.iterdir()] == ["copy.armnn"]


def test_help_imports_nothing_heavy():
    program = (
        "import sys, ulna.cli, ulna.dropin.execute_network, ulna.dropin.armnn_converter\n"
        "ulna.cli.main(['--help'], standalone_mode=False)\n"
        "assert not {'numpy', 'PIL', 'rich', 'llvmlite', 'onnx'} & set(sys.modules)"
    )
    assert b"compile" in subprocess.run([sys.executable, "-c", program], capture_output=True, check=True).stdout


def test_importing_ulna_is_enough_to_reach_its_tools_and_drop_ins():
    subprocess.run([sys.executable, "-c", "import ulna; ulna.dropin.install, ulna.tools.run"], check=True)


@pytest.mark.parametrize("command", main.commands)
def test_help_lists_the_values_of_options(command):
    text = "".join(output_of(main, command, "--help").split())
    values = {"--backends": "GpuAcc", "--target": "neon-i8mm", "--reference": "avx512-vnni", "--precision": "bf16"}
    assert "{" not in text and all(value in text for option, value in values.items() if option in text)


def test_the_list_of_commands_cuts_no_description_short():
    assert "..." not in output_of(main, "--help").partition("Commands:")[2]

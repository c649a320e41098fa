"""`ulna exec` and `ulna.dropin.install`, each in a process of its own."""

import os
import subprocess
import sys

import pytest

OWNERS = """
import onnxruntime, tflite_runtime.interpreter
from ai_edge_litert import interpreter
InvalidArgument = onnxruntime.capi.onnxruntime_pybind11_state.InvalidArgument
kinds = onnxruntime.InferenceSession, InvalidArgument, interpreter.Interpreter, tflite_runtime.interpreter.Delegate
print(*{kind.__module__.split(".")[0] for kind in kinds})
"""


def python(*arguments, **options):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, timeout=120, **options)


def printed(*arguments, **options):
    done = python(*arguments, **options)
    assert not done.returncode, done.stderr
    return done.stdout.split()


def test_a_script_keeps_its_arguments_and_status_and_its_children_get_ulna(tmp_path):
    (script := tmp_path / "app.py").write_text(
        f"""
import subprocess, sys
print(__name__, *sys.argv[1:], flush=True)
subprocess.run([sys.executable, "-c", {OWNERS!r}])
sys.exit(7)
"""
    )
    done = python("-m", "ulna", "exec", script, "--help", "-E")
    assert (done.returncode, done.stdout.split()) == (7, ["__main__", "--help", "-E", "ulna"]), done.stderr


def test_a_module_runs_and_the_systems_own_sitecustomize_does_too(tmp_path):
    (tmp_path / "app.py").write_text("import sys, sitecustomize; print(sitecustomize.MARK, 'numpy' in sys.modules)")
    (tmp_path / "sitecustomize.py").write_text("MARK = 'own'")
    path = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])
    assert printed("-m", "ulna", "exec", "-m", "app", env=os.environ | {"PYTHONPATH": path}) == ["own", "False"]


@pytest.mark.parametrize("flags", [["-uI"], ["-W", "ignore", "-E"], ["-uX", "dev", "-S"], ["-Wignore", "-I"]])
def test_options_that_would_skip_the_drop_ins_are_refused(flags):
    done = python("-m", "ulna", "exec", *flags, "-c", "pass")
    assert done.returncode and "install()" in done.stderr


def test_letters_in_an_options_value_are_not_flags():
    assert printed("-m", "ulna", "exec", "-uWignore::ImportWarning", "-ucprint('SEI')", "-E") == ["SEI"]


def test_the_real_engines_serve_until_install_and_their_tools_after_it():
    program = f"""
import ulna.dropin, onnxruntime, ai_edge_litert.interpreter
print(onnxruntime.InferenceSession.__module__.split(".")[0])
ulna.dropin.install()
{OWNERS}
import onnxruntime.datasets, ai_edge_litert.schema_py_generated
"""
    assert printed("-c", program) == ["onnxruntime", "ulna"]


def test_no_real_engine_need_be_installed():
    program = f"""
import importlib.machinery, importlib.metadata, ulna.dropin
find_spec, engines = importlib.machinery.PathFinder.find_spec, ("onnxruntime", "ai_edge_litert")
importlib.machinery.PathFinder.find_spec = lambda name, *rest: None if name in engines else find_spec(name, *rest)
ulna.dropin.install()
{OWNERS}
from onnxruntime.transformers.io_binding_helper import TypeHelper
print(TypeHelper.__module__.split(".")[0], importlib.metadata.version("onnxruntime") == onnxruntime.__version__)
print(importlib.metadata.version("tflite-runtime") == tflite_runtime.__version__)
"""
    assert printed("-c", program) == ["ulna", "ulna", "True", "True"]

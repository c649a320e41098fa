import sys

import pytest

import ulna
from tests.support.graphs import model_of, tensor


@pytest.mark.parametrize(
    ("name", "module", "extra"),
    [("GpuAcc", "pyopencl", "opencl"), ("TosaRef", "tosa_tools.tosa_reference_model", "tosa")],
)
def test_a_backend_without_its_extra_is_skipped_and_says_what_to_install(monkeypatch, name, module, extra):
    monkeypatch.setitem(sys.modules, module, None)
    (placement,) = model_of(lambda b, x: b.clamp(x, 0), tensor([2]), backends=[name, "CpuRef"]).placement
    assert placement.backend == "CpuRef"
    assert f"install Ulna's '{extra}' extra" in placement.refusals[name]


@pytest.mark.parametrize("name", ["CpuAcc", "CpuRef", "GpuAcc", "TosaRef"])
def test_an_unknown_option_is_refused_with_or_without_the_extra(name):
    with pytest.raises(ulna.OptionError, match=f"{name} has no option 'speed'"):
        model_of(lambda b, x: b.clamp(x, 0), tensor([2]), backends=[name], backend_options={name: {"speed": 1}})

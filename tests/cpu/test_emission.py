"""Code for CPUs and systems that the tests can't run on: LLVM must take it, and choose the intended instructions.

LLVM ends the process when it can't, so each target has a process of its own.
"""

import subprocess
import sys
from dataclasses import replace

import pytest

from tests.cpu.cases import GENERATORS, case
from tests.cpu.objects import object_of
from tests.support.commands import ROOT
from tests.support.graphs import graph_of, tensor
from ulna.backends.contract import Options
from ulna.backends.cpu.driver import lower
from ulna.backends.cpu.lower.lowering import Lowering
from ulna.backends.cpu.lower.quantized import is_quantized
from ulna.jit import compiler
from ulna.jit.targets import TARGETS
from ulna.native import loader
from ulna.native.entry import Entry
from ulna.native.executor import Executor
from ulna.native.host import cross_target
from ulna.native.linker import PlacedObject

X86_LINUX = "x86_64-unknown-linux-gnu"
PACKS = ["vpackssdw", "vpshufb", "vcvtps2dq"]
RESERVED = ["x18,", "w18,"]
ELF, MACH_O = b"\x7fELF", b"\xcf\xfa\xed\xfe"


def kernels(target):
    """Of every kind of layer, in every style."""
    found = {Entry(): None, Executor(): None, Executor(3): None}
    sines = graph_of(lambda b, x: b.map("sin", x), tensor([9], "float64"))
    table = graph_of(lambda b, x: b.convert(b.map("tanh", x), x.storage), tensor([4000], "int8", 0.1))
    for graph in [sines, table, *(case(f"{name}-0").graph for name in GENERATORS)]:
        lowering = Lowering(target, Options(), not is_quantized(graph))
        lower(lowering, graph)
        found |= dict.fromkeys(step.kernel for step in lowering.program.steps)
    return list(found)


def print_assembly(name, triple, precision):
    target = cross_target(name, triple).in_precision(precision)
    for kernel in kernels(target):
        print(compiler.to_assembly(loader.source(kernel, target), target))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "triple", "precision", "wanted", "unwanted"),
    [
        ("avx-vnni", X86_LINUX, "fp32", ["{vex}\tvpdpbusd", "{vex}\tvpdpwssd", *PACKS], ["%zmm", "%ymm16"]),
        ("avx512", X86_LINUX, "fp32", ["vpmaddwd", "%zmm31", *PACKS], ["vpdp"]),
        ("avx512-vnni", "x86_64-apple-macosx11", "fp32", ["vpdpbusd", "vpdpwssd", "%zmm31", *PACKS], ["{vex}"]),
        ("avx512-vnni", "x86_64-linux-android", "bf16", ["vdpbf16ps"], ["{vex}"]),
        ("neon-i8mm", "arm64-apple-macosx11", "bf16", ["smmla", "sdot", "bfmmla"], RESERVED),
        ("neon-dot", "aarch64-linux-android", "fp16", ["sdot", "fmla"], ["smmla", *RESERVED]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_every_kernel_compiles(name, triple, precision, wanted, unwanted):
    code = f"from tests.cpu.test_emission import print_assembly; print_assembly{name, triple, precision}"
    done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    words = done.stdout
    assert [word for word in wanted if word not in words] == [] == [word for word in unwanted if word in words]


@pytest.mark.parametrize(
    ("target", "triple", "magic"),
    [
        ("neon-i8mm", "arm64-apple-macosx11", MACH_O),
        ("avx512-vnni", "x86_64-apple-macosx11", MACH_O),
        ("neon-dot", "aarch64-linux-android", ELF),
        ("armv7", "armv7a-linux-androideabi", ELF),
        ("avx-vnni", "x86_64-linux-android", ELF),
    ],
)
def test_an_object_has_its_systems_format(target, triple, magic):
    graph = case("inverted_bottleneck-int8-0").graph
    code, _ = object_of(graph, target=target, triple=triple)
    assert code.startswith(magic)


@pytest.mark.parametrize(("name", "architecture"), [("neon-dot", "aarch64"), ("avx2", "x86_64")])
def test_code_for_a_process_on_macos_is_elf_that_the_linker_takes(name, architecture):
    target = replace(TARGETS[name], triple=f"{architecture}-apple-macosx11.0.0-elf")
    graph = graph_of(lambda b, x: b.map("tanh", b.map("atan2", x, x)), tensor([9]))
    lowering = Lowering(target, Options(), True)
    lower(lowering, graph)
    for routine in (Entry(), Executor(), *(step.kernel for step in lowering.program.steps)):
        parsed = PlacedObject(compiler.to_object(loader.source(routine, target), target), 0)
        assert "routine" in parsed.link(bytearray(parsed.end), 0)

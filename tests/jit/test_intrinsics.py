"""AVX-512's packs, shuffles and word products against their portable definitions, which the emulated targets use.

No such CPU is needed: the operands are constants, and LLVM works out the intrinsics by its own model of them.
"""

import re
from dataclasses import replace

import llvmlite.binding as llvm
import numpy as np
import pytest

from tests.support.graphs import random_array, tensor
from ulna.jit import compiler
from ulna.jit.language import Module
from ulna.jit.targets import TARGETS, Target
from ulna.jit.values import I8, I16, I32, U8, U16, Pointer, join

VBMI = replace(TARGETS["avx512-vnni"].extended(), byte_mac=TARGETS["avx512"].byte_mac)  # LLVM folds no VNNI product


class Table(Pointer):
    """LLVM reads at most 32 bytes of a constant at a time."""

    def __add__(self, offset):
        return Table(self.function, super().__add__(offset).ref)

    def load(self, dtype, lanes=1):
        most = min(lanes, 32 // dtype.itemsize)
        return join([Pointer.load(self + first * dtype.itemsize, dtype, most) for first in range(0, lanes, most)])


def packing(wide, narrow):
    return lambda kind, target, vector, table: kind.pack(
        target, vector(wide) >> 3 * wide.itemsize, vector(wide), narrow
    )


def word_products(kind, target, vector, table):
    return kind.multiply_add(target, target.word_mac, vector(I32), vector(I16), vector(I16))


OPERATIONS = {
    **{f"pack to {narrow}": packing(I16, narrow) for narrow in (I8, U8)},
    **{f"pack to {narrow}": packing(I32, narrow) for narrow in (I16, U16)},
    "look up": lambda kind, target, vector, table: kind.look_up(target, table, vector(U8)),
    "word products": word_products,
}


def folded(operation, kind, target):
    module, rng = Module(target), np.random.default_rng(0)
    module.data("table", rng.bytes(256))
    function = module.function("result")

    def vector(dtype):
        numbers = random_array(tensor([target.lanes(dtype)], dtype), rng)
        return function.constants((numbers >> rng.integers(0, 4 * dtype.itemsize, numbers.size)).tolist(), dtype)

    function.leave(operation(kind, target, vector, Table(function, "@table")))
    machine = compiler._machine(target)
    parsed = compiler._prepared(re.sub(r"call (<.*?>) asm .*\((.*)\)", r"bitcast \2 to \1", str(module)), machine)
    builder = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=1))
    builder.getModulePassManager().run(parsed, builder)
    (result,) = re.findall(r"ret <.*> (<i\d+ .*>)", str(parsed))
    return result


@pytest.mark.parametrize("name", OPERATIONS)
@pytest.mark.parametrize("target", [TARGETS["avx2"], TARGETS["avx512"], VBMI], ids=lambda target: target.name)
def test_an_intrinsic_means_what_its_portable_definition_does(target, name):
    assert folded(OPERATIONS[name], type(target), target) == folded(OPERATIONS[name], Target, target)


@pytest.mark.parametrize(
    ("name", "hint"), [("generic", "pause"), ("avx2", "pause"), ("neon", "isb"), ("armv7", "yield")]
)
def test_a_spin_loop_tells_the_core(name, hint):
    module = Module(target := TARGETS[name])
    function = module.function("spin")
    target.pause(function)
    function.leave(function.index(0))
    assert hint in compiler.to_assembly(str(module), target).split()

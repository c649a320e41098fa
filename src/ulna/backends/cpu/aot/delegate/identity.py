"""Telling whether an interpreter holds a given file, and which of its subgraphs a context stands for.

TFLite shows a delegate a model's tensors and operators, but not in a form that can be compared in full: each
operator's options are a struct of unknown size. However, a tensor's name and data are pointers into the file's bytes.
One such pointer, an *anchor*, says where the file would start, and a hash of what lies there settles the matter.

With another model that address may be unmapped. So the bytes are copied through a pipe, and the system, which
refuses a bad address, does the reading.
"""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ulna.backends.cpu.aot.delegate import abi
from ulna.backends.cpu.aot.module import ObjectModule
from ulna.formats.flatbuffer import Table, array
from ulna.formats.tflite import schema
from ulna.formats.tflite.tensors import Buffers
from ulna.jit.language import Function
from ulna.jit.values import BOOL, I32, I64, U32, Pointer, Vec
from ulna.memory import address_of

_CHUNK = 4096
"""An empty pipe takes this much without blocking."""
O_CLOEXEC = 0o2000000
"""So that a program which another thread starts meanwhile doesn't inherit the pipe."""
_WIDEST_ELEMENT = 8
_MULTIPLIER = 0x9E3779B97F4A7C15
_HAS_HASH = "delegate.has_hash"


class _Named(Table):
    name = array(3, "B")


class Anchor(NamedTuple):
    tensor: int
    field: int
    """Which of the tensor's pointers."""
    offset: int
    """Where in the file it points."""


def _anchors(file: bytes, buffers: Buffers, subgraph: schema.SubGraph) -> Iterator[Anchor]:
    start = address_of(np.frombuffer(file, np.uint8))
    for index, tensor in enumerate(subgraph.tensors):
        if (name := tensor.viewed_as(_Named).name).size:
            yield Anchor(index, abi.Tensor.NAME, address_of(name) - start)
    for index, tensor in enumerate(subgraph.tensors):
        data = buffers[tensor.buffer]
        offset = address_of(data) - start
        if data.size and not tensor.is_variable and offset % _WIDEST_ELEMENT == 0:  # TFLite copies misaligned data
            yield Anchor(index, abi.Tensor.DATA, offset)


def anchors(file: bytes, model: schema.Model) -> list[Anchor | None]:
    """For each subgraph, an anchor that no other has."""
    buffers = Buffers(file, model)
    candidates = [list(_anchors(file, buffers, subgraph)) for subgraph in model.subgraphs]
    uses = Counter(anchor for own in candidates for anchor in own)
    return [next((anchor for anchor in own if uses[anchor] == 1), None) for own in candidates]


def _hash(contents: bytes) -> int:
    """A polynomial in the 32-bit words, modulo 2⁶⁴. It tells apart files that nobody has made to collide."""
    chunks = np.frombuffer(contents + bytes(-len(contents) % _CHUNK), U32).reshape(-1, _CHUNK // 4)
    powers = np.array([pow(_MULTIPLIER, n, 2**64) for n in range(_CHUNK // 4, -1, -1)], np.uint64)
    total = 0
    for chunk in chunks:
        total = (total * int(powers[0]) + int(chunk @ powers[1:])) % 2**64
    return total


def _emit_has_hash(module: ObjectModule) -> None:
    """`bool has_hash(start, size, hash)`, which is false for memory that can't be read."""
    function = module.private_function(_HAS_HASH)
    (start,), size, wanted = function.pointers(1), function.parameter(I64), function.parameter(I64)
    ends, chunk = function.stack(8), function.stack(_CHUNK)
    with function.when(function.call("pipe2", [ends, function.constant(O_CLOEXEC, I32)], I32) < 0):
        function.leave(function.constant(False, BOOL))
    reading, writing = ends.load(I32), (ends + 4).load(I32)
    done, total = function.variable(size.constant(0)), function.variable(size.constant(0))
    with function.forever() as stop_if:
        count = (size - done.get()).at_most(_CHUNK)
        function.run("memset", [chunk, function.constant(0, I32), function.index(_CHUNK)])
        stop_if(function.call("write", [writing, start + done.get(), count], I64) < count)
        stop_if(function.call("read", [reading, chunk, count], I64) < count)
        with function.loop(_CHUNK, step=4) as offset:
            total.set(total.get() * _MULTIPLIER + (chunk + offset).load(U32).cast(I64))
        done.set(done.get() + count)
        stop_if(done.get() >= size)
    function.run("close", [reading])
    function.run("close", [writing])
    function.leave(done.get().equals(size) & total.get().equals(wanted))


class Identity:
    def __init__(self, module: ObjectModule, file: bytes) -> None:
        _emit_has_hash(module)
        self._start, self._whole = ((len(part), _hash(part)) for part in (file[:_CHUNK], file))

    def holds(self, function: Function, context: Pointer, anchor: Anchor, *, in_full: bool) -> Vec:
        """Whether the context is the anchor's subgraph. Unless `in_full`, only the file's start is compared."""
        holds = function.variable((context + abi.Context.TENSORS_SIZE).load(I64) > anchor.tensor)
        for size, digest in (self._start, self._whole) if in_full else (self._start,):
            with function.when(holds.get()):
                start = (abi.tensor(context, anchor.tensor) + anchor.field).load_pointer() + -anchor.offset
                holds.set(function.call(_HAS_HASH, [start, function.index(size), function.index(digest)], BOOL))
        return holds.get()

"""The walk over the graph, and how tensors are stored on the way.

A core op mixes storages freely, but a layer of Arm NN takes and gives one data type. A node becomes a quantized
layer where its types agree; otherwise its operands are dequantized, and its result is quantized afterwards.
A tensor of more axes than Arm NN allows is held flat.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeAlias, TypeVar, Unpack

from ulna.errors import ModelError, UnsupportedError
from ulna.formats.armnn.schema import MAX_RANK
from ulna.ir import FLOAT32, Graph, Node, Op, Quantization, Shape, Storage, Value
from ulna.network import Network, Tensor
from ulna.network.assembly import Operand, Options
from ulna.network.descriptor import Descriptor
from ulna.network.netlist import Netlist
from ulna.ops import (
    Broadcast,
    Builder,
    Clamp,
    Convert,
    Map,
    Movement,
    Pool,
    Reinterpret,
    Reshape,
    Resize,
    Slice,
    Transpose,
)

_UNIT = Quantization(1)
_Function = TypeVar("_Function", bound=Callable[..., Tensor | Sequence[Tensor]])
_Test: TypeAlias = Callable[[Node], bool]


class Rule(NamedTuple):
    write: Callable[..., Tensor | Sequence[Tensor]]
    """Called with the network, the node and its operands. If quantized, it is given the output's `Options`."""
    quantized: _Test | None
    """Whether it can take the node's operands quantized. `None` takes them as they are, and picks its own result."""


_RULES: dict[type[Op], Rule] = {}


def rule(kind: type[Op], quantized: _Test | None = lambda node: True) -> Callable[[_Function], _Function]:
    def register(function: _Function) -> _Function:
        _RULES[kind] = Rule(function, quantized)
        return function

    return register


@contextmanager
def writing(what: str) -> Iterator[None]:
    try:
        yield
    except ModelError as error:
        raise UnsupportedError(f"{what} can't be written as .armnn: {error}") from None


def lacking(what: str) -> UnsupportedError:
    return UnsupportedError(f"Arm NN has no {what}")


def held(storage: Storage) -> Storage:
    """In Arm NN narrow integers are always quantized, and wide ones with a scale of 1 never are."""
    if storage.dtype.kind not in "iu" or storage.quantization not in (None, _UNIT):
        return storage
    return Storage(storage.dtype, _UNIT if storage.dtype.itemsize < 4 else None)


def options_for(storage: Storage) -> Options:
    options = Options(dtype=storage.dtype)
    return options | {"quantization": storage.quantization} if storage.quantization else options


def per_tensor(x: Tensor | Value | Storage) -> bool:
    return x.quantization is not None and x.quantization.axis is None


def _takes_flat_operands(node: Node) -> bool:
    """Whether the node's rule needs no axes of its operands."""
    if isinstance(node.op, Map):
        return all(x.type.size in (1, node.output.type.size) for x in node.inputs)
    return isinstance(node.op, Reshape | Transpose | Broadcast | Clamp | Convert | Reinterpret)


class Exporter(Network):
    """A network whose layers are named after the node that is being written, and that folds constants."""

    title = ""

    def layers(self, descriptor: Descriptor, *inputs: Operand | None, **options: Unpack[Options]) -> list[Tensor]:
        options["name"] = self.title
        return super().layers(descriptor, *inputs, **options)

    def _unused(self, name: str) -> str:
        """Any name may repeat here. The later layer gets a number after it."""
        return name

    def wrap(self, value: Value) -> Tensor:
        """A constant, without a copy."""
        if value.storage != (storage := held(value.storage)):
            value = Builder().reinterpret(value, storage.quantization)
        return Tensor("constant", self, value, value)

    def moved(self, x: Tensor, op: Reshape | Transpose | Slice) -> Tensor:
        """`op` on a constant, which stays one."""
        return self.wrap(Builder().apply(op, x._value))

    def shaped(self, x: Tensor, shape: Sequence[int]) -> Tensor:
        if tuple(shape) == x.shape:
            return x
        return self.moved(x, Reshape(tuple(shape))) if x.constant else self.reshape(x, shape)

    def ordered(self, x: Tensor, order: Shape) -> Tensor:
        return self.moved(x, Transpose(order)) if x.constant else self.transpose(x, order)

    def part(self, x: Tensor, axis: int, index: int, count: int) -> Tensor:
        """One of `count` equal parts along `axis`."""
        size = x.shape[axis] // count
        ranges = [range(index * size, (index + 1) * size) if i == axis else range(n) for i, n in enumerate(x.shape)]
        if x.constant:
            return self.moved(x, Slice(tuple(ranges)))
        return self.slice(x, [r.start for r in ranges], [len(r) for r in ranges])

    def rounded(self, x: Tensor) -> Tensor:
        """To the nearest whole number, ties to even. Adding 1.5 × 2²³ does that to the remainder by 2."""
        wide = self.converted(x, Storage(FLOAT32))
        even = self.floor(wide * 0.5) * 2
        return even + (wide - even + 1.5 * 2**23 - 1.5 * 2**23)

    def converted(self, x: Tensor, storage: Storage) -> Tensor:
        """The same numbers in `storage`, as the core op `Convert` gives them."""
        if x.storage == storage:
            return x
        if x.constant:
            return self.wrap(Builder().convert(x._value, storage))
        if storage.quantization:
            x = x if x.quantization or x.dtype.kind == "f" else self.cast(x, FLOAT32)
            if held(storage).quantization:
                return self.quantize(x, storage.dtype, storage.quantization)
            return self.cast(self.rounded(x), storage.dtype)
        if x.quantization:
            x = self.dequantize(x)
        return x if x.storage == storage else self.cast(x, storage.dtype, held(storage).quantization)

    def real(self, x: Tensor) -> Tensor:
        return self.converted(x, Storage(FLOAT32)) if x.quantization else x

    def node(self, node: Node, operands: Sequence[Tensor], target: Storage) -> list[Tensor]:
        """The node's results. The first is stored as `target`."""
        if (found := _RULES.get(type(node.op))) is None:
            raise lacking(f"layer for {node.op.name}")
        is_flat = any(len(x.shape) < value.rank for x, value in zip(operands, node.inputs, strict=True))
        if is_flat and not _takes_flat_operands(node):
            raise lacking(f"{node.op.name} on more than {MAX_RANK} axes")
        options: Any = {}
        if isinstance(node.op, Movement):
            data = node.op.data(len(operands))
            if len({operands[i].storage for i in data}) > 1 or not all(map(per_tensor, (operands[i] for i in data))):
                operands = [self._real(node, operands, i) if i in data else x for i, x in enumerate(operands)]
        elif found.quantized:
            lead = operands[0]
            agree = per_tensor(lead) and per_tensor(target) and lead.dtype == target.dtype and target.dtype.itemsize < 4
            is_real = node.inputs[0].storage.real_dtype == FLOAT32  # and not plain bytes, which are held as quantized
            if agree and is_real and found.quantized(node):
                options = options_for(target)
            else:
                operands = [self._real(node, operands, i) for i in range(len(operands))]
        results = found.write(self, node, *operands, **options)
        if not isinstance(results, Tensor):
            return list(results)
        shape, size = node.output.shape, node.output.type.size
        if math.prod(results.shape) != size:
            raise lacking(f"{node.op.name} that gives the shape {list(shape)}")
        results = self.shaped(results, shape if len(shape) <= MAX_RANK else [size])
        return [results if results.storage == held(target) else self.converted(results, target)]

    def _real(self, node: Node, operands: Sequence[Tensor], index: int) -> Tensor:
        """An operand as the plain numbers that the node takes it for."""
        x, value = operands[index], node.inputs[index]
        if value.storage.real_dtype == FLOAT32:
            return self.converted(x, Storage(FLOAT32))
        if x.quantization and not isinstance(node.op, Movement | Pool | Resize):
            raise lacking(f"arithmetic on {value.dtype} that is not quantized")
        return x


def _early_storages(graph: Graph) -> dict[Value, Storage]:
    """The floats that are only clamped, reshaped or transposed, and then quantized: they can be so from the start."""
    uses = Counter([*graph.outputs, *(value for node in graph.nodes for value in node.inputs)])
    early: dict[Value, Storage] = {}
    for node in reversed(graph.nodes):
        if isinstance(node.op, Convert | Clamp | Reshape | Transpose):
            x, storage = node.inputs[0], early.get(node.output, node.output.storage)
            if x.storage == Storage(FLOAT32) and uses[x] == 1 and per_tensor(storage) and storage.dtype.itemsize < 4:
                early[x] = storage
    return early


def as_netlist(graph: Graph, input_names: Sequence[str], output_names: Sequence[str]) -> Netlist:
    if len(graph.inputs) > len(input_names) or len(graph.outputs) > len(output_names):
        raise UnsupportedError("the model keeps state between runs, and a .armnn file can't")
    net, early = Exporter(), _early_storages(graph)
    tensors: dict[Value, Tensor] = {}

    def tensor(value: Value) -> Tensor:
        if value not in tensors:
            tensors[value] = net.wrap(value)
        return tensors[value]

    for value, name in zip(graph.inputs, input_names, strict=True):
        with writing(f"input {name!r}"):
            tensors[value] = net.input(name or "input", value.shape, value.dtype, held(value.storage).quantization)
    for node in graph.pruned().nodes:
        with writing(str(node)):
            net.title = node.layers[0] if node.layers else node.op.name
            target = early.get(node.outputs[0], node.outputs[0].storage)
            tensors.update(zip(node.outputs, net.node(node, [*map(tensor, node.inputs)], target), strict=True))
    for value, name in zip(graph.outputs, output_names, strict=True):
        with writing(f"output {name!r}"):
            if value.rank > MAX_RANK:
                raise lacking(f"tensors of {value.rank} axes")
            net._bind(tensor(value), name)
    return net._netlist

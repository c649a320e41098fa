"""Recognising how the converter writes one item of a list inside a loop, as every Keras GRU and RNN does.

It emits `concat(list[:i], item, list[i + 1:])`. Those slices change size each time round, which would force the
loop to be unrolled. As one scatter the write has fixed shapes.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import replace

from ulna.frontend import Key, Layer
from ulna.ir import Value
from ulna.ops import Builder, ScatterND
from ulna.ops.compose.slicing import scatter


def with_list_writes(
    layers: Sequence[Layer], constants: Mapping[Key, Value], outputs: Iterable[Key], plain: Container[Key]
) -> list[Layer]:
    """`plain` holds the results of the layers whose options are all defaults: axis 0, no activation."""
    readers = Counter([*outputs, *(key for layer in layers for key in layer.inputs)])
    writers = Counter(key for layer in layers for key in layer.outputs)
    producers = {key: layer for layer in layers for key in layer.outputs if key in plain and writers[key] == 1}

    def operands(key: Key, kind: str, count: int) -> Sequence[Key]:
        layer = producers.get(key)
        return layer.inputs if layer and layer.kind == kind and len(layer.inputs) == count else [None] * count

    def holds(key: Key, number: int) -> bool:
        return key in constants and bool((constants[key].data == number).all())

    def leading(vector: Key, rest: int) -> Key:
        """The scalar at the head of a vector whose other elements are all `rest`."""
        head, tail = operands(vector, "CONCATENATION", 2)
        return operands(head, "RESHAPE", 2)[0] if holds(tail, rest) else None

    replaced: dict[Key, Layer | None] = {}
    """By a layer's output: its replacement, or `None` if it goes."""
    for key, layer in producers.items():
        before, item, after = operands(key, "CONCATENATION", 3)
        (items, start, size), (same, resumption, remainder) = (operands(part, "SLICE", 3) for part in (before, after))
        index, (counter, step) = leading(size, -1), operands(leading(resumption, 0), "ADD", 2)
        is_write = index is not None and (index, items) == (counter, same) and readers[before] == readers[after] == 1
        if is_write and None not in (items, item) and holds(start, 0) and holds(step, 1) and holds(remainder, -1):
            replaced |= {key: replace(layer, inputs=(items, index, item), translate=_write), before: None, after: None}
    rewritten = (replaced.get(layer.outputs[0], layer) if layer.outputs else layer for layer in layers)
    return [layer for layer in rewritten if layer]


def _write(b: Builder, inputs: Sequence[Value | None]) -> list[Value]:
    items, index, item = (value for value in inputs if value)
    return [scatter(b, ScatterND(), items, b.reshape(index, (1, 1)), item)]

"""One graph with free extents, the shapes to run it on, and the answers."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from tests.cpu.cases import Case
from tests.support.free_shapes import EDGES
from tests.support.graphs import graph_of, random_array
from ulna import ModelError, RunError
from ulna.extents import Symbols
from ulna.frontend import ImportedGraph, ImportedModel, Layer, Port
from ulna.ir import FLOAT32, TensorSpec, TensorType
from ulna.ops import evaluate

MOST_CASES = 40
_MOST_ELEMENTS = 1_000_000
"""In the inputs of all a trial's cases, which bounds the reference's time."""
LENGTH = "length"
"""The name of the extent along which a part of the state grows."""


def sized(kind, sizes):
    """In a trial's types, a string is the name of a free extent."""
    return TensorType(tuple(sizes[n] if isinstance(n, str) else n for n in kind.shape), kind.storage)


class Declared(NamedTuple):
    shape: tuple
    storage: object


def declared(shape, kind):
    """A tensor that is stored as `kind` is."""
    return Declared(tuple(shape), kind.storage)


def symbolic(types, sizes):
    """The types, with a free extent for each name."""
    extents = dict(zip(sizes, Symbols(list(sizes.values())).extents, strict=True))
    return [sized(kind, extents) for kind in types]


def edge(dice, most, least=2):
    """An extent at or beside the edge of a tile. Few are below `least`, since those need plans of their own."""
    if not dice.between(0, 60):
        return dice.between(0, least - 1)
    return dice.pick(dice.between(least, most), dice.pick(least, *(n for n in EDGES if least <= n <= most)))


def random_arrays(types, rng):
    return [np.asarray(random_array(kind, rng)) for kind in types]


@dataclass(frozen=True)
class Trial:
    build: Callable
    """From a builder, the inputs and the state, to the outputs and the new state. It is traced many times."""
    inputs: Sequence[Declared]
    sizes: Sequence[dict | None]
    """For each case, the free extents by name. `None` resets the state."""
    check: Callable = Case.check
    arrays: Callable = random_arrays
    state: Sequence[Declared] = ()
    has_portable_bits: bool = False
    """Whether every target must give the same bits."""
    precision: str = "fp32"

    def fixed(self):
        """A trial of the first shape alone, with no extent free."""
        if self.state:
            return self
        return replace(self, inputs=[sized(kind, self.sizes[0]) for kind in self.inputs], sizes=[{}])

    def model(self, names_extents):
        """With inputs x0, x1, ..., outputs y0, y1, ..., and state that goes from old0, ... to new0, ..."""

        def port(name, kind, length=LENGTH):
            shape = tuple(None if isinstance(n, str) else n for n in kind.shape)
            names = [length if n == LENGTH else n for n in kind.shape] if names_extents or self.state else []
            return Port(name, TensorSpec(name, shape, kind.storage.dtype, kind.storage.quantization, tuple(names)))

        first = {LENGTH: 0} | self.sizes[0]
        graph = graph_of(self.build, *(sized(kind, first) for kind in (*self.inputs, *self.state)))
        inputs = [port(f"x{i}", kind) for i, kind in enumerate(self.inputs)]
        inputs += [port(f"old{i}", kind) for i, kind in enumerate(self.state)]
        names = [f"y{i}" for i in range(len(graph.outputs) - len(self.state))]
        outputs = [Port(name, TensorSpec(name, (), FLOAT32, has_rank=False, has_type=False)) for name in names]
        outputs += [port(f"new{i}", kind, "new length") for i, kind in enumerate(self.state)]
        keys = (tuple(each.key for each in ports) for ports in (inputs, outputs))
        layer = Layer("layer", "Trial", *keys, lambda b, operands: self.build(b, *operands))
        return ImportedModel("test", ImportedGraph(tuple(inputs), tuple(outputs), (layer,), {}))

    def cases(self, rng):
        """Each is a `Case`, or `None` for a reset. One has no graph if its inputs must be refused."""
        state, elements = None, 0
        for sizes in self.sizes:
            if sizes is None:
                yield (state := None)
                continue
            if state is None:
                empty = [sized(kind, {LENGTH: 0} | sizes) for kind in self.state]
                state = [kind.storage.encode(np.zeros(kind.shape, np.float32)) for kind in empty]
            types = [sized(kind, sizes) for kind in self.inputs]
            inputs = self.arrays(types, rng)
            types += [TensorType(array.shape, kind.storage) for array, kind in zip(state, self.state, strict=True)]
            try:
                graph = graph_of(self.build, *types)
                results = evaluate(graph, inputs + state)
            except (ModelError, RunError):
                yield Case(None, inputs, None, False)
                continue
            count = len(graph.outputs) - len(state)
            state = results[count:]
            yield Case(replace(graph, outputs=graph.outputs[:count]), inputs, results[:count], self.has_portable_bits)
            if (elements := elements + sum(math.prod(kind.shape) for kind in types)) > _MOST_ELEMENTS:
                return

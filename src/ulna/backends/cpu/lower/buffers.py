"""Buffer assignment: where each value is best written, so that its readers need no copy.

Padding, concatenation, reshapes and transposes compute nothing, and cost nothing if their operand is already in the
right place. So before a value is written, its destination is chosen by looking ahead at its users. In order:

1. If a convolution or a pool pads it: a buffer with a halo around it, which is the padding. So too if a loop over
   bands of rows reaches past its edges.
2. If it is an output: the caller's array.
3. If an op only moves it: the matching view of that op's own destination, which is chosen in the same way.
   So too if only a scatter reads it, which then works in place.
4. Otherwise, or if that would leave its last axis scattered: a new buffer.

With `c = concat(a, b)` along the channels and then a 3x3 convolution of `c`, one buffer serves all three:

    . . . . . . . .      . is the halo of `c`
    . a a b a a b .      the producers of `a` and `b` write their channels of each pixel, and `concat` is no step
    . . . . . . . .

These are only hints. A reader always checks where its operand is, and copies it if that won't do. Offsets in the arena
come later, from the buffers' lifetimes.
"""

from collections.abc import Callable, Mapping
from functools import cached_property, reduce

from ulna.backends.cpu.lower.band_ops import LineBuffer, RowBands
from ulna.backends.cpu.views import Buffer, View
from ulna.codegen.expression import Encoding
from ulna.extents import span
from ulna.ir import Graph, Node, Value
from ulna.ops import Concat, Movement, Pad, Reshape, ScatterND, Transpose
from ulna.ops.window import is_padded, widest
from ulna.passes.matching import inverse

_MAX_LOOKAHEAD = 16


def slots(view: View, concat: Node) -> list[View]:
    """The part of a concatenation's `view` that each operand fills."""
    assert isinstance(concat.op, Concat)
    axis, start, parts = concat.op.axis, 0, []
    for value in concat.inputs:
        parts.append(view.slice(axis, span(start, start + value.shape[axis])))
        start += value.shape[axis]
    return parts


class BufferAssignment:
    def __init__(
        self, graph: Graph, encoding: Callable[[Value, list[Node]], Encoding], outputs: Mapping[Value, View]
    ) -> None:
        """`encoding` says how a value's users want it held, and `outputs` where the graph's results should go."""
        self._graph, self._encoding, self._outputs = graph, encoding, outputs
        self._destinations: dict[Value, View] = {}
        self._slots: dict[Node, dict[Value, View]] = {}
        self._overwritten: set[Buffer] = set()
        """The buffers in which a scatter works in place. They can't hold a value that is read elsewhere too."""

    @cached_property
    def _users(self) -> dict[Value, list[Node]]:
        return self._graph.users()

    def destination(self, value: Value, lookahead: int = _MAX_LOOKAHEAD) -> View:
        """A view whose last axis is contiguous."""
        if value not in self._destinations:
            users = self._users.get(value, [])
            view = self._with_halo(value, users) or self._outputs.get(value)
            if view is None and lookahead and value.type.size:
                view = self._inside_a_user(value, users, lookahead - 1)
                if view and view.buffer in self._overwritten and (len(users) > 1 or value in self._graph.outputs):
                    view = None
            if view is None or not view.has_dense_channels:
                # Products read many rows at once, and staggered rows don't compete for the same sets of the cache.
                new_buffer = View.staggered if all(user.op.is_product for user in users) else View.dense
                view = new_buffer(value.shape, self._encoding(value, users))
            self._destinations[value] = view
        return self._destinations[value]

    def _with_halo(self, value: Value, users: list[Node]) -> View | None:
        """With the widest padding that any user wants on each side."""
        wanted = [halo for user in users if user.inputs[0] is value and (halo := user.op.halo)]
        for node in (value.producer, *users):
            if node and isinstance(node.op, RowBands):
                wanted.append(node.op.halos[(*node.inputs, *node.outputs).index(value)])
        wanted = list(filter(is_padded, wanted))
        if not wanted:
            return None
        return View.with_halo(value.shape, self._encoding(value, users), ((0, 0), *reduce(widest, wanted), (0, 0)))

    def _inside_a_user(self, value: Value, users: list[Node], lookahead: int) -> View | None:
        """Each case undoes what an op does to a view."""
        for user in users:
            if not isinstance(user.op, Movement | ScatterND | LineBuffer) or user.output.storage != value.storage:
                continue
            match user.op:
                case Concat():
                    if user not in self._slots:
                        parts = slots(self.destination(user.output, lookahead), user)
                        self._slots[user] = dict(zip(user.inputs, parts, strict=True))
                    return self._slots[user][value]
                case Pad(pads=pads) | LineBuffer(pads=pads) if user.inputs[0] is value:
                    return self.destination(user.output, lookahead).interior(pads)
                case Reshape() if len(users) == 1:
                    return self.destination(user.output, lookahead).reshape(value.shape)
                case Transpose(order) if len(users) == 1:
                    return self.destination(user.output, lookahead).transpose(inverse(order))
                case ScatterND() if len(users) == 1 and user.inputs[0] is value:
                    view = self.destination(user.output, lookahead)
                    self._overwritten.add(view.buffer)
                    return view
        return None

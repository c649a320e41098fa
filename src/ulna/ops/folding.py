"""Constant folding: computing a node while the graph is traced, because all of its operands are constants.

A small result is computed at once. A large one becomes a recipe, which runs whenever a backend reads it.

Two kinds of node stay in the graph instead, and wait for `run`. One that fails may lie in a branch that is never
taken. And a file of 300 bytes can ask for hours of arithmetic, so folding has a budget. That grows with the weights
that are read, so transposing or dequantizing them is always within it.
"""

import math
from collections.abc import Callable, Hashable
from functools import cache

from ulna.errors import RunError
from ulna.ir import UNKNOWN, Array, Constant, Node, Op, TensorType, Value
from ulna.ir.constant import SMALL
from ulna.ops.elementwise import DIVISIONS, Map
from ulna.ops.evaluate import evaluate_node
from ulna.ops.families import Windowed
from ulna.ops.half_precision import remember_origin
from ulna.ops.host import Host
from ulna.ops.indexing import Gather, GatherND, ScatterND
from ulna.ops.movement import Movement

_MAX_RECIPE_DEPTH = 8
_SLOW_FUNCTIONS = {"erf", "gelu", "pow", "atan2", "rem", "floor_mod"}
# Work is counted in elements that NumPy reads or writes, which take about a nanosecond each.
_BASE_BUDGET = 2**29
_BUDGET_PER_WEIGHT = 256
_NEGLIGIBLE_COST = 16 * SMALL
"""Folds this cheap are free, so that arithmetic on shapes never waits for a run."""
_COST_PER_TAP = 4096
"""The references of windowed ops go round a Python loop for each place in the window."""
_COST_OF_A_SLOW_ELEMENT = 32


class _Recipe(Constant):
    __slots__ = ("node",)

    def __init__(self, node: Node, compute: Callable[[], Array], key: Hashable, depth: int, cost: int) -> None:
        super().__init__(compute, key, depth, cost)
        self.node = node


def recipe_of(value: Value) -> Node | None:
    """The folded node that computes a large constant."""
    return value.constant.node if isinstance(value.constant, _Recipe) else None


class FoldingBudget:
    """The work that folding may still take."""

    def __init__(self, work: float = _BASE_BUDGET) -> None:
        self._left = work
        self._counted: set[Constant] = set()
        """Constants that can't add to the budget: those that did so before, and the results of folds."""
        self._recipes: dict[Hashable, Constant] = {}

    def fold(self, node: Node) -> bool:
        """Turn the node's outputs into constants, unless computing them fails. Raises `OverBudget`."""
        sources = [value.constant for value in node.inputs if value.constant]
        cost = _own_cost(node) + sum(source.cost for source in set(sources))
        depth = 1 + max(source.depth for source in sources)
        is_small = depth == 1 and all(value.type.size <= SMALL for value in node.outputs)
        try:
            if is_small or depth > _MAX_RECIPE_DEPTH or len(node.outputs) != 1 or isinstance(node.op, Host):
                self._fold_now(node, sources, cost)
            else:
                self._fold_to_recipe(node, sources, cost, depth)
        except RunError:
            return False
        if not is_small:
            self._counted.update(value.constant for value in node.outputs if value.constant)
        return True

    def _fold_now(self, node: Node, sources: list[Constant], cost: int) -> None:
        self._pay(cost, node)
        for value, array in zip(node.outputs, _results(node, sources), strict=True):
            value.constant = Constant.holding(array)
            if UNKNOWN in value.shape:
                value.type = TensorType(array.shape, value.storage)
        remember_origin(node)

    def _fold_to_recipe(self, node: Node, sources: list[Constant], cost: int, depth: int) -> None:
        key = _recipe_key(node, sources)
        if key in self._recipes:
            node.output.constant = self._recipes[key]
            return
        self._pay(cost, node)

        def compute() -> Array:
            return _results(node, sources)[0]

        if _can_fail(node):
            compute()  # a recipe must not fail later, when a backend reads it
        # A small result is kept once it has been computed, since it may have taken much work.
        is_kept = node.output.type.size <= SMALL
        node.output.constant = _Recipe(node, cache(compute) if is_kept else compute, key, depth, cost)
        remember_origin(node)
        self._recipes[key] = node.output.constant

    def _pay(self, cost: int, node: Node) -> None:
        if cost <= _NEGLIGIBLE_COST:
            return
        for value in node.inputs:
            if value.constant and value.type.size > SMALL and value.constant not in self._counted:
                self._counted.add(value.constant)
                self._left += _BUDGET_PER_WEIGHT * value.type.size
        if cost > self._left:
            raise OverBudget
        self._left -= cost


class OverBudget(Exception):
    """The node would take more work than folding has left."""


def barrier(kind: TensorType) -> Op:
    """An op that hands a constant on when the model runs. No later pass can fold what reads its result."""
    return Host("DeferredConstant", _unchanged, (kind,))


def is_barrier(op: Op) -> bool:
    return isinstance(op, Host) and op.function is _unchanged


def _unchanged(array: Array) -> list[Array]:
    return [array]


def _results(node: Node, sources: list[Constant]) -> list[Array]:
    return evaluate_node(node, [source.array() for source in sources])


def _own_cost(node: Node) -> int:
    written = sum(abs(value.type.size) for value in node.outputs)
    if isinstance(node.op, Movement):
        return written
    elements = written + sum(value.type.size for value in node.inputs)
    if isinstance(node.op, Host) or (isinstance(node.op, Map) and node.op.function in _SLOW_FUNCTIONS):
        return _COST_OF_A_SLOW_ELEMENT * elements
    taps = math.prod(node.op.window.size) if isinstance(node.op, Windowed) else 0
    return elements + node.macs + taps * (_COST_PER_TAP + written)


def _can_fail(node: Node) -> bool:
    """Whether some operands stop the run: an index out of range, or an integer division by zero."""
    if isinstance(node.op, Map):
        return node.op.function in DIVISIONS and node.inputs[0].storage.real_dtype.kind in "iu"
    return isinstance(node.op, Gather | GatherND | ScatterND)


def _recipe_key(node: Node, sources: list[Constant]) -> Hashable:
    storages = (value.storage for value in (node.output, *node.inputs))
    return (node.op, *storages, *(source.key for source in sources))

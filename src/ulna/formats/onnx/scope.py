"""Where a graph's layers are collected, and which names its nodes can see."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from ulna.formats.onnx import schema
from ulna.frontend import Key, Layer
from ulna.frontend.ordering import topologically_sorted
from ulna.ir import Value
from ulna.ops.checks import require


@dataclass
class Block:
    """The layers and constants of one graph, with the functions that it calls inlined."""

    layers: list[Layer] = field(default_factory=list)
    constants: dict[Key, Value] = field(default_factory=dict)
    nesting: int = 0

    def ordered(self) -> tuple[Layer, ...]:
        return topologically_sorted(self.layers)


@dataclass
class Scope:
    """The names that nodes can see, and what else they take from the graph or function that holds them."""

    block: Block
    opsets: Mapping[str, int]
    keys: dict[str, Key | None] = field(default_factory=dict)
    outer: Scope | None = None
    attributes: Mapping[str, object] = field(default_factory=dict)
    """Those of the function that is being called."""
    kinds: Mapping[str, schema.TensorKind | None] = field(default_factory=dict)
    prefix: str = ""
    """Of the layers' names."""
    is_main: bool = False
    """Only the main graph's tensors have their own names as keys."""

    def key(self, name: str) -> Key | None:
        """`None` is an optional tensor that is left out."""
        scope: Scope | None = self
        while name and scope:
            if name in scope.keys:
                return scope.keys[name]
            scope = scope.outer
        require(not name, f"nothing writes the tensor {name!r}")
        return None

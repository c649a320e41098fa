"""The functions that a model defines, and how large the model is once their calls are inlined."""

from collections.abc import Iterable, Sequence

from ulna.formats.onnx import schema
from ulna.limits import MAX_NODES
from ulna.ops.checks import require

_MAX_CALL_DEPTH = 64


def domain_named(name: str) -> str:
    """The standard domain has two names."""
    return "" if name == "ai.onnx" else name


def opset_versions(imports: Iterable[schema.Opset]) -> dict[str, int]:
    return {domain_named(opset.domain): opset.version for opset in imports}


def require_few_nodes(count: int) -> None:
    require(count <= MAX_NODES, f"the model is past the limit of {MAX_NODES:,} nodes")


class Functions:
    def __init__(self, functions: Iterable[schema.Function]) -> None:
        self._by_name = {(domain_named(f.domain), f.name, f.overload): f for f in functions}
        self._sizes: dict[tuple[schema.Function | schema.Graph, int], int] = {}
        """By body, and by the depth at which it was met."""

    def called_by(self, node: schema.Node) -> schema.Function | None:
        return self._by_name.get((domain_named(node.domain), node.op_type, node.overload))

    def inlined_size(self, nodes: Sequence[schema.Node], depth: int = 0) -> int:
        """How many nodes these come to, with their bodies and calls. It refuses too many without making them."""
        require(depth <= _MAX_CALL_DEPTH, f"functions call each other past the limit of {_MAX_CALL_DEPTH} deep")
        size = len(nodes)
        for node in nodes:
            function = self.called_by(node)
            attributes = (*node.attributes, *function.defaults) if function else node.attributes
            bodies: list[schema.Function | schema.Graph | None] = [function, *(attribute.g for attribute in attributes)]
            for body in filter(None, bodies):
                if (body, depth) not in self._sizes:
                    self._sizes[body, depth] = self.inlined_size(body.nodes, depth + 1)
                size += self._sizes[body, depth]
        require_few_nodes(size)
        return size

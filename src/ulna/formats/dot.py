"""A graph as Graphviz source."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields, is_dataclass
from itertools import count, zip_longest
from textwrap import shorten

from ulna.ir import Graph, Node, Op, Value

_COLOURS = ("#cfe8ff", "#ffe3bf", "#d5f2d0", "#f1d6f5", "#fff5b8", "#ffd4d4")
_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})
_MAX_LINE = 200


def write(
    graph: Graph,
    *,
    input_names: Sequence[str] = (),
    output_names: Sequence[str] = (),
    backends: Mapping[Node, str] | None = None,
) -> str:
    """A box for each node, with its layers, settings and constants. `backends` labels and colours them."""
    head = ['graph [fontname="Helvetica"];', 'edge [fontname="Helvetica", fontsize=9];']
    head.append('node [fontname="Helvetica", fontsize=10, shape=box, style="rounded,filled", fillcolor="#f4f4f4"];')
    lines = [*head, *_Drawing(backends or {}).lines(graph, input_names, output_names)]
    return "digraph model {\n" + "".join(f"  {line}\n" for line in lines) + "}\n"


def _label(*lines: str) -> str:
    """A plain quoted string, in which nothing that a model's names hold has a meaning."""
    cut = (line if len(line) <= _MAX_LINE else line[:_MAX_LINE] + "…" for line in lines)
    printable = ("".join(c if c.isprintable() else "\ufffd" for c in line) for line in cut)
    return '"' + "\\n".join(line.translate(_ESCAPES) for line in printable) + '"'


def _settings(op: Op) -> list[str]:
    if not is_dataclass(op) or op.bodies:
        return []
    items = ((field, getattr(op, field.name)) for field in fields(op) if field.repr)
    return [shorten(f"{field.name} = {value}", 100) for field, value in items if value not in (field.default, op.name)]


class _Drawing:
    def __init__(self, backends: Mapping[Node, str]) -> None:
        self.backends = backends
        self.colours = {name: _COLOURS[i % len(_COLOURS)] for i, name in enumerate(dict.fromkeys(backends.values()))}
        self.ids = (f"n{number}" for number in count())

    def lines(self, graph: Graph, input_names: Sequence[str], output_names: Sequence[str]) -> Iterator[str]:
        producers: dict[Value, str] = {}

        def edge(value: Value, reader: str) -> str:
            return f"{producers[value]} -> {reader} [label={_label(f' {value.type}')}];"

        def port(role: str, number: int, name: str | None, *more: str) -> tuple[str, str]:
            own = next(self.ids)
            return own, f"{own} [shape=ellipse, fillcolor=white, label={_label(name or f'{role} {number}', *more)}];"

        for number, (value, name) in enumerate(zip_longest(graph.inputs, input_names[: len(graph.inputs)])):
            producers[value], line = port("input", number, name or value.name)
            yield line
        for node in graph.nodes:
            own = next(self.ids)
            producers.update(dict.fromkeys(node.outputs, own))
            yield self._box(own, node)
            yield from (edge(value, own) for value in node.inputs if not value.constant)
            for number, body in enumerate(node.op.bodies):
                anchor = next(self.ids)
                yield f"subgraph cluster_{anchor} {{"
                yield f"  style=dashed; label={_label(f'{node.op.name}, body {number}')}; {anchor} [shape=point];"
                yield from (f"  {line}" for line in self.lines(body, (), ()))
                yield f"}} {own} -> {anchor} [style=dashed, arrowhead=none];"
        for number, (value, name) in enumerate(zip_longest(graph.outputs, output_names[: len(graph.outputs)])):
            notes = [f"constant {value.type}"] if value.constant else []
            own, line = port("output", number, name, *notes)
            yield line
            if not value.constant:
                yield edge(value, own)

    def _box(self, own: str, node: Node) -> str:
        text = [node.op.name, *node.layers, *_settings(node.op)]
        text += [f"constant {value.type}" for value in node.inputs if value.constant]
        if (backend := self.backends.get(node)) is None:
            return f"{own} [label={_label(*text)}];"
        return f'{own} [fillcolor="{self.colours[backend]}", label={_label(*text, f"on {backend}")}];'

"""The page's three drawings: the graph, the timeline and the memory plan."""

from collections.abc import Iterable, Iterator, Sequence

from ulna.tools.profiling.layer_names import cut_at_start, short_names
from ulna.tools.profiling.measurements import Buffer, LayerNode, Measurements, StepGroup
from ulna.tools.profiling.page.markup import Markup, tag
from ulna.tools.units import duration, size

_WIDTH = 900
_BOX_WIDTH, _BOX_HEIGHT, _ROW, _MARGIN, _LANE = 240, 34, 44, 56, 8
_WIDEST_KIND, _WIDEST_NAME = 22, 38
_COLD, _HOT = (255, 243, 205), (232, 84, 42)
_TICKS = 4


def colours(times: Sequence[float]) -> list[str]:
    longest, channels = max(times, default=0) or 1, list(zip(_COLD, _HOT, strict=True))
    mixed = (bytes(round(cold + (hot - cold) * time / longest) for cold, hot in channels) for time in times)
    return [f"#{colour.hex()}" for colour in mixed]


def step_times(report: Measurements, layer: StepGroup) -> str:
    steps = (report.steps[number] for number in layer.steps)
    return "\n".join(f"{step.kernel}: {duration(step.seconds)}, {step.share:.1%}" for step in steps)


def _link(report: Measurements, number: int, layer: StepGroup, shapes: Sequence[Markup]) -> Markup:
    """Shapes that name the layer's steps under the pointer, and lead to its row in the table."""
    summary = tag("title", "\n".join([step_times(report, layer), *layer.layers]))
    return tag("a", summary, shapes, href=f"#step{number}")


def _lanes(spans: Iterable[tuple[int, int]]) -> dict[tuple[int, int], int]:
    """For each span of rows, a lane that it shares only with spans from the same row. Short ones go inside."""
    lanes: list[dict[int, int]] = []  # in each, by row, the start of the span that passes it
    chosen = {}
    for start, end in sorted(spans, key=lambda span: span[1] - span[0]):
        rows = range(start, end)
        free = (n for n, lane in enumerate(lanes) if all(lane.get(row, start) == start for row in rows))
        if (number := next(free, len(lanes))) == len(lanes):
            lanes.append({})
        lanes[number].update(dict.fromkeys(rows, start))
        chosen[start, end] = number
    return chosen


def _edges(nodes: Sequence[LayerNode]) -> Iterator[Markup]:
    """An edge goes straight down to the next row, or round the side, past the boxes in between."""
    spans = [(source, row) for row, node in enumerate(nodes) for source in node.sources]
    lanes = _lanes((start, end) for start, end in spans if end > start + 1)
    spacing = min(_LANE, (_MARGIN - 2 * _LANE) / (max(lanes.values(), default=0) or 1))
    for start, end in spans:
        if (start, end) not in lanes:
            yield tag("path", d=f"M{_MARGIN + _BOX_WIDTH // 2} {start * _ROW + _BOX_HEIGHT}V{end * _ROW}")
            continue
        x, top, bottom = _MARGIN - 1.5 * _LANE - lanes[start, end] * spacing, start * _ROW + 24, end * _ROW + 10
        yield tag("path", d=f"M{_MARGIN} {top}H{x + 6:.1f}q-6 0 -6 6V{bottom - 6}q0 6 6 6H{_MARGIN}")


def graph(report: Measurements, layers: Sequence[StepGroup]) -> Markup:
    """One column, so that it fits its panel however the model branches. A layer with no step of its own is fused."""
    fills = colours([layer.seconds for layer in layers])
    fused_into = {name: number for number, layer in enumerate(layers) for name in layer.layers}
    own = {layer.name: number for number, layer in enumerate(layers)}
    names, boxes = short_names((node.name for node in report.graph), _WIDEST_NAME), []
    for row, node in enumerate(report.graph):
        number, x, y = own.get(node.name, fused_into[node.name]), _MARGIN, row * _ROW
        time = duration(layers[number].seconds) if node.name in own else "fused"
        box = [
            tag("rect", x=x, y=y, width=_BOX_WIDTH, height=_BOX_HEIGHT, rx=5, fill=fills[number]),
            tag("text", cut_at_start(node.kind, _WIDEST_KIND), x=x + 7, y=y + 14, class_="kind"),
            tag("text", time, x=x + _BOX_WIDTH - 7, y=y + 14, text_anchor="end"),
            tag("text", names[node.name], x=x + 7, y=y + 28, class_="name"),
        ]
        boxes.append(_link(report, number, layers[number], box))
    frame = f"0 -1 {_MARGIN + _BOX_WIDTH + 1} {len(report.graph) * _ROW + 1}"
    return tag("svg", _edges(report.graph), boxes, id="graph", viewBox=frame)


def _axis(labels: Sequence[str], y: int) -> Iterator[Markup]:
    for tick, label in enumerate(labels):
        anchor = "start" if not tick else "end" if tick == _TICKS else "middle"
        yield tag("text", label, x=_WIDTH * tick / _TICKS, y=y, text_anchor=anchor, class_="tick")


def timeline(report: Measurements, layers: Sequence[StepGroup]) -> Markup:
    """The steps end to end, in a lane for each backend."""
    fills = colours([layer.seconds for layer in layers])
    owners = {step: number for number, layer in enumerate(layers) for step in layer.steps}
    lanes, bars, x = list(report.backends), [], 0.0
    for place, step in enumerate(report.steps):
        number, width, y = owners[place], _WIDTH * step.share, 36 * lanes.index(step.backend)
        bar = [tag("rect", x=x, y=y, width=width, height=32, fill=fills[number])]
        if width > 22:
            bar.append(tag("text", str(number + 1), x=x + width / 2, y=y + 20, text_anchor="middle"))
        bars.append(_link(report, number, layers[number], bar))
        x += width
    ticks = _axis([duration(report.seconds * tick / _TICKS) for tick in range(_TICKS + 1)], 36 * len(lanes) + 10)
    return tag("svg", bars, ticks, id="timeline", viewBox=f"0 0 {_WIDTH} {36 * len(lanes) + 14}")


def memory_plan(buffers: Sequence[Buffer]) -> Markup:
    """Steps run left to right, and offsets bottom to top."""
    height, steps = 130, 1 + max(buffer.last for buffer in buffers)
    top = max(buffer.offset + buffer.size for buffer in buffers) or 1
    blocks = [
        tag(
            "rect",
            tag("title", f"{size(buffer.size)} at offset {buffer.offset:,}"),
            x=_WIDTH * buffer.first / steps,
            y=height * (1 - (buffer.offset + buffer.size) / top),
            width=_WIDTH * (buffer.last + 1 - buffer.first) / steps,
            height=max(height * buffer.size / top, 1.0),
        )
        for buffer in buffers
    ]
    ticks = _axis(["first step", "", "", "", "last step"], height + 14)
    scale = tag("text", size(top), x=_WIDTH, y=11, text_anchor="end", class_="tick")
    return tag("svg", blocks, scale, ticks, id="memory", viewBox=f"0 0 {_WIDTH} {height + 18}")

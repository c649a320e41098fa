"""A profile as one web page, with no scripts and no links to other files."""

from collections import Counter
from collections.abc import Iterable, Sequence
from importlib.resources import files

from ulna.tools.profiling.kernel_names import explained
from ulna.tools.profiling.layer_names import short_names
from ulna.tools.profiling.measurements import Measurements, StepGroup
from ulna.tools.profiling.page import figures
from ulna.tools.profiling.page.markup import Markup, tag
from ulna.tools.units import amount, duration, size

_HEAD = Markup(
    '<meta charset="utf-8"><meta name="viewport" content="width=device-width">'
    """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">"""
)


def _meter(label: str, fraction: float, colour: str) -> Markup:
    bar = tag("i", style=f"width:{min(fraction, 1):.1%};background:{colour}")
    return tag("td", tag("div", bar, tag("span", label), class_="meter"))


def _figures(group: StepGroup, longest: float, colour: str) -> list[Markup]:
    return [
        tag("td", duration(group.seconds), class_="number"),
        _meter(f"{group.share:.1%}", group.seconds / (longest or 1), colour),
        tag("td", amount(group.macs) if group.macs else "", class_="number"),
        tag("td") if group.peak_share is None else _meter(f"{group.peak_share:.0%}", group.peak_share, "#8fc1f5"),
    ]


def _table(titles: Sequence[str], groups: Sequence[StepGroup], leads: Iterable[list[Markup]], anchor: str) -> Markup:
    """A row for each group: its own leading cells, and then its figures."""
    times = [group.seconds for group in groups]
    rows = (
        tag("tr", cells, _figures(group, max(times), colour), id=f"{anchor}{number}")
        for number, (group, cells, colour) in enumerate(zip(groups, leads, figures.colours(times), strict=True))
    )
    headings = (
        tag("th", title, class_="number" if title in ("Time", "MACs") else "")
        for title in (*titles, "Time", "Share", "MACs", "Of peak")
    )
    return tag("table", tag("tr", headings), rows)


def _kinds(report: Measurements, layers: Sequence[StepGroup]) -> Markup:
    kinds, counts = report.by_kind(), Counter(layer.kind for layer in layers)
    leads = ([tag("td", group.kind), tag("td", str(counts[group.kind]), class_="wide")] for group in kinds)
    return _table(["Operator", "Layers"], kinds, leads, "kind")


def _layers(report: Measurements, layers: Sequence[StepGroup]) -> Markup:
    names, leads = short_names(layer.name for layer in layers), []
    for number, layer in enumerate(layers, 1):
        kernels = ", ".join(layer.kernels) + (f" ({', '.join(layer.backends)})" if len(report.backends) > 1 else "")
        steps = figures.step_times(report, layer)
        name = tag("td", tag("bdi", names[layer.name]), title="\n".join(layer.layers), class_="wide name")
        leads.append([tag("td", str(number), class_="number"), name, tag("td", kernels, title=steps, class_="kernel")])
    return _table(["", "Layer", "Kernels"], layers, leads, "step")


def _kernels(report: Measurements) -> Markup:
    meanings = explained(step.kernel for step in report.steps if step.backend == "CpuAcc")
    entries = (tag("div", tag("dt", name), tag("dd", meaning)) for name, meaning in meanings.items())
    return tag("dl", entries) if meanings else tag("p", "Each kernel is named after its op.")


def _headline(report: Measurements) -> Markup:
    facts = {
        f"a run, median of {report.runs}": duration(report.seconds),
        "multiply-accumulates": amount(sum(step.macs for step in report.steps)),
        **{f"peak in {kind}": f"{amount(rate)}MAC/s" for kind, rate in report.peak_macs_per_second.items()},
        **{part: size(count) for part, count in report.memory.items() if count},
    }
    return tag("ul", (tag("li", tag("b", value), label) for label, value in facts.items()))


def _section(title: str, remark: str, content: Markup, name: str = "") -> Markup:
    return tag("section", tag("h2", title, tag("small", remark)), content, class_=name)


def page(report: Measurements, title: str) -> str:
    layers = report.by_layer()
    devices = ", ".join(f"{name} on {device}" for name, device in report.backends.items())
    threads = f"{report.threads} thread{'s' * (report.threads > 1)}"
    plan = figures.memory_plan(report.buffers) if report.buffers else tag("p", "This run has no single planned arena.")
    details = [
        _section("Operators", "the slowest kind first", _kinds(report, layers)),
        _section("Timeline", "one run, numbered by layer", figures.timeline(report, layers)),
        _section("Memory plan", "each buffer's place in the arena, for as long as it is needed", plan),
        _section("Kernels", "what their names mean", _kernels(report)),
        _section("Layers", "each against the machine's measured peak", _layers(report, layers)),
    ]
    body = [
        tag("header", tag("h1", title, tag("small", f"{devices}, {threads}")), _headline(report)),
        tag("main", _section("Graph", "redder is slower", figures.graph(report, layers), "side"), tag("div", details)),
    ]
    style = tag("style", Markup(files(__name__).joinpath("page.css").read_text(encoding="utf-8")))
    return "<!doctype html>" + tag("html", tag("head", _HEAD, tag("title", title), style), tag("body", body), lang="en")

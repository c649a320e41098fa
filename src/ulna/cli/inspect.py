"""`ulna inspect`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import click

from ulna.cli import options
from ulna.terminal import devices, print_json, say, shortened, table

if TYPE_CHECKING:
    from ulna.tools.inspection import LayerReport, TensorReport


def _type(tensor: TensorReport | None) -> str:
    from ulna.ir import shape_text

    if tensor is None:
        return ""
    extents = [name or extent for name, extent in zip(tensor.extent_names, tensor.shape, strict=True)]
    return f"{shape_text(extents)} {tensor.dtype}"


def _quantization(tensor: TensorReport) -> str:
    if tensor.axis is not None:
        return f"{len(tensor.scales)} scales along axis {tensor.axis}"
    return f"scale {tensor.scales[0]:.6g}, zero point {tensor.zero_points[0]}" if tensor.scales else ""


def _placement(layer: LayerReport) -> str:
    backends = ", ".join(layer.backends) or "–"
    refusals = [f"not {backend}: {reason}" for backend, reason in layer.refusals.items()]
    return "; ".join([backends, *refusals])


def _metadata(key: str, value: object) -> str:
    return f"{len(value)} {key}" if isinstance(value, list) else f"{key} {shortened(str(value))}"


@click.command()
@options.model
@options.loading
@options.as_json
def inspect(path: str, **given: Any) -> None:
    """Show a model's tensors, layers, memory and backends."""
    from ulna import tools
    from ulna.tools.units import amount, size

    report = tools.inspect(options.load_main(path, given))
    if given["as_json"]:
        print_json(report)
        return
    edges = [("input", x) for x in report.inputs] + [("output", y) for y in report.outputs]
    table(["Tensor", "Name", "Type", "Quantization"], ([role, x.name, _type(x), _quantization(x)] for role, x in edges))
    say()
    is_planned = bool(report.memory)
    rows = (
        [
            shortened(layer.name),
            layer.kind,
            _type(layer.output),
            amount(layer.macs) if layer.macs else "",
            _placement(layer) if is_planned else "?",
        ]
        for layer in report.layers
    )
    table(["Layer", "Operator", "Output", ">MACs", "Runs on"], rows)
    say()
    facts = {
        "Format": report.format,
        "Operators": ", ".join(f"{count} {kind}" for kind, count in report.operators.items()),
        "MACs": "" if report.macs is None else f"{report.macs:,}",
        "Memory": ", ".join(f"{part} {size(count)}" for part, count in report.memory.items() if count),
        "Backends": devices(report.backends),
        "Signatures": ", ".join(report.signatures),
        "Metadata": ", ".join(_metadata(key, value) for key, value in report.metadata.items()),
        "Incomplete": report.note,
    }
    for title, text in facts.items():
        if text:
            say(f"{title:12}{text}")

"""`ulna compare`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import click

from ulna.cli import options
from ulna.terminal import FILE, parse_shapes, print_json, say, shortened, table

if TYPE_CHECKING:
    from ulna.tools.comparison.report import Comparison

_MOST_NAMED = 5
"""How many unmatched layers to name. A quantizer may add hundreds, which `--json` lists."""


def _setup(text: str) -> dict[str, Any]:
    """The keywords for `ulna.load` that a list such as `CpuAcc,avx2,fp16` stands for."""
    backends, setup = [], dict[str, Any]()
    for word in text.replace(",", " ").split():
        if word[0].isupper():  # only backends' names start with a capital
            backends.append(word)
            continue
        kind = "precision" if word in options.PRECISIONS else "rounding" if word in options.ROUNDINGS else "target"
        if setup.setdefault(kind, word) != word:
            raise click.UsageError(f"a setup has one {kind}, but {text!r} names {setup[kind]} and {word}")
    if target := setup.pop("target", None):
        if backends and "CpuAcc" not in backends:
            raise click.UsageError(f"{text!r} names the target {target}, but not CpuAcc, which targets are for")
        setup["backend_options"] = {"CpuAcc": {"target": target}}
    return {"backends": backends or ["CpuAcc", "CpuRef"], **setup}


def _show(result: Comparison) -> None:
    for name, note in result.inputs.items():
        say(f"{name}: {note}")
    rows = [
        [
            shortened(layer.layer),
            layer.kind,
            *(f"{error:.2g}" for error in (layer.total, layer.inherited, layer.own)),
            "" if layer.own_steps is None else f"{layer.own_steps:.3g}",
            "diverges" if layer.diverges else "",
        ]
        for layer in result.layers
    ]
    table(["Layer", "Operator", ">Error", ">Inherited", ">Own", ">Own steps", ""], rows)
    if result.unmatched:
        names = ", ".join(map(shortened, result.unmatched[:_MOST_NAMED]))
        more = f" and {rest} more" if (rest := len(result.unmatched) - _MOST_NAMED) > 0 else ""
        say(f"Without a counterpart, and not compared: {names}{more}")
    for name, error in result.outputs.items():
        say(f"Error of output {name}: {error:.2g}")
    for line in result.verdict.split("\n"):
        say(line, bold=True)


@click.command()
@options.model
@click.argument("other", required=False, type=FILE)
@click.option(
    "-a",
    "--reference",
    cls=options.Listing,
    default="CpuRef",
    metavar="SETUP",
    help="How to run the reference. List any of: backends ({backends}), a target ({targets}), "
    "a precision ({precisions}) and a rounding ({roundings}). Default: CpuRef.",
)
@click.option(
    "-b",
    "--candidate",
    default="CpuAcc,CpuRef",
    metavar="SETUP",
    help="How to run the candidate, in the same words. Default: CpuAcc,CpuRef.",
)
@click.option(
    "--tolerance",
    type=click.FloatRange(0),
    metavar="ERROR",
    help="The largest relative error that a layer may add, such as 0.01. Default: one that suits the two runs.",
)
@options.inputs
@options.reading
@options.shapes
@options.as_json
def compare(path: str, other: str | None, reference: str, candidate: str, files: list[str], **given: Any) -> None:
    """Find the first layer at which two runs diverge.

    MODEL is the reference. The candidate is OTHER, such as MODEL's quantized version, or else MODEL again.
    A SETUP says how one of them runs, as in `-a CpuAcc,avx2` or `-b fp16`.
    """
    from ulna import tools

    shapes = {"shapes": parse_shapes(given["shapes"])}
    result = tools.compare(
        path,
        other,
        options.input_files(files),
        reference=_setup(reference) | shapes,
        candidate=_setup(candidate) | shapes,
        tolerance=given["tolerance"],
        options=options.input_options(given),
    )
    if given["as_json"]:
        print_json(result)
    else:
        _show(result)

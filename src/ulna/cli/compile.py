"""`ulna compile`."""

from collections.abc import Sequence
from typing import Any

import click

from ulna.cli import options
from ulna.terminal import print_json, say


def _fixed_inputs(assignments: Sequence[str]) -> dict[str, Any]:
    from ulna.tools.inputs.text_tensors import parse_numbers

    parts = [text.rpartition("=") for text in assignments]
    if not all(name for name, _, _ in parts):
        raise click.UsageError("write each --fix as NAME=VALUE, such as --fix sr=16000")
    return {name: parse_numbers([numbers], f"--fix {name}").values.tolist() for name, _, numbers in parts}


@click.command("compile")
@options.model
@click.option(
    "-o", "--output", metavar="NAME", required=True, help="Write NAME.o and NAME.h. Every C name starts with NAME."
)
@click.option(
    "--shared", is_flag=True, help="Write ulna.h and a shared library instead: libNAME.so, libNAME.dylib or NAME.dll."
)
@click.option("--delegate", is_flag=True, help="Write a shared library that is also a TFLite delegate for this model.")
@click.option(
    "--target",
    cls=options.Listing,
    metavar="A,B",
    help="The instruction set, or several for a library, from {targets}. Default: this CPU's best.",
)
@click.option(
    "--triple",
    metavar="TRIPLE",
    help="The system to compile for, such as aarch64-linux-android or x86_64-linux-musl. "
    "Default: this one, or Linux if the target has another architecture.",
)
@click.option(
    "--threads",
    type=click.IntRange(1),
    default=4,
    metavar="N",
    help="How many threads to plan for. A run may use any number, unless this is 1. Default: 4.",
)
@options.precision
@options.rounding
@click.option("--signature", metavar="NAME", help="Compile only this entry point. Default: all of them.")
@options.shapes
@options.state
@click.option("--fix", multiple=True, metavar="NAME=VALUE", help="Make an input, such as a sample rate, a constant.")
@options.as_json
def compile_model(path: str, output: str, fix: Sequence[str], **given: Any) -> None:
    """Compile a model to an object file or a shared library."""
    from ulna import tools
    from ulna.tools.units import size

    # The model won't run in this process, and loading it on CpuRef compiles nothing.
    model = options.load(path, {**given, "backends": "CpuRef", "threads": None})
    choices = {name: given[name] for name in ("target", "triple", "signature", "threads", "shared", "delegate")}
    written = tools.compile_model(model, output, fixed=_fixed_inputs(fix), **choices)
    (code_file, header), sizes = written, written.sizes
    if given["as_json"]:
        print_json({"written": written, **{f"{part}_bytes": count for part, count in sizes._asdict().items()}})
        return
    say(f"Wrote {code_file} and {header}")
    unpacked = f", unpacked weights up to {size(sizes.unpacked)}" if sizes.unpacked else ""
    say(f"Code {size(sizes.code)}, weights {size(sizes.weights)}, workspace {size(sizes.workspace)}{unpacked}")

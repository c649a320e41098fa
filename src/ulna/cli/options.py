"""The options that several commands share."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

import click

import ulna
from ulna.terminal import FILE, numbers, parse_shapes

if TYPE_CHECKING:
    from ulna.tools import InputOptions

Function = TypeVar("Function", bound=Callable[..., Any])
InputFiles: TypeAlias = list[str] | dict[str, str]

PRECISIONS = ("fp32", "fp16", "bf16", "int8")
ROUNDINGS = ("nearest", "tflite")
"""Both repeat what `ulna.load` takes, so that `--help` need not import NumPy."""


def _together(*decorators: Callable[[Any], Any]) -> Callable[[Function], Function]:
    def decorate(function: Function) -> Function:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return decorate


class Listing(click.Option):
    """An option whose help names a list, such as `{backends}`. It is filled in only for `--help`, as that is slow."""

    def get_help_record(self, ctx: click.Context) -> tuple[str, str] | None:
        from ulna.backends.registry import installed
        from ulna.jit.targets import TARGETS

        values = {"backends": sorted(installed()), "targets": TARGETS, "precisions": PRECISIONS, "roundings": ROUNDINGS}
        names, text = super().get_help_record(ctx) or ("", "")
        return names, text.format_map({kind: ", ".join(each) for kind, each in values.items()})


model = click.argument("path", metavar="MODEL", type=FILE)
as_json = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
labels = click.option(
    "--labels", type=FILE, help="A file with a class name on each line. Default: the labels in the model's metadata."
)
shapes = click.option(
    "--shape",
    "shapes",
    multiple=True,
    metavar="[NAME=]1,3,320,320",
    help="Set an input's shape. Repeat for each input.",
)
state = click.option(
    "--state",
    multiple=True,
    metavar="INPUT=OUTPUT",
    help="Feed an input with an output of the run before. A * stands for the same text in both names.",
)
inputs = click.option(
    "-i",
    "--input",
    "files",
    multiple=True,
    metavar="[NAME=]FILE",
    help="A picture, sound, .npy, .npz or text file. Repeat for each input. Default: random values.",
)
precision = click.option(
    "--precision", type=click.Choice(PRECISIONS), help="Allow float32 layers to use this arithmetic. Default: fp32."
)
rounding = click.option(
    "--rounding",
    type=click.Choice(ROUNDINGS),
    help="How quantized layers round. tflite matches LiteRT's reference kernels to the bit. Default: nearest.",
)
loading = _together(
    click.option(
        "--backends",
        cls=Listing,
        metavar="A,B",
        help="The backends to use, in order of preference, from {backends}. Default: CpuAcc,CpuRef.",
    ),
    click.option(
        "--threads", type=click.IntRange(1), metavar="N", help="Threads for one run. Default: one for each CPU."
    ),
    precision,
    rounding,
    shapes,
    state,
)
pictures = _together(
    click.option(
        "--mean",
        type=numbers(float, "127.5"),
        help="The model gets (pixel - mean) / std, with pixels from 0 to 255. Give one number, or R,G,B.",
    ),
    click.option("--std", type=numbers(float, "127.5"), help="See --mean."),
    click.option("--bgr", is_flag=True, help="Put a picture's blue channel first."),
    click.option("--crop", is_flag=True, help="Crop a picture to the input's proportions, rather than stretching it."),
)
reading = _together(
    pictures,
    click.option(
        "--values",
        type=click.Choice(["real", "stored"]),
        help="For a quantized input, whether a file holds real values or the stored integers. "
        "Default: floats are real, and integers are stored.",
    ),
    click.option(
        "--sample-rate",
        type=click.IntRange(1),
        metavar="HZ",
        help="The sample rate that the model expects. Default: the one in its metadata, or 16000.",
    ),
)


def _state(pairs: Sequence[str]) -> dict[str, str]:
    if bare := [pair for pair in pairs if "=" not in pair]:
        raise click.UsageError(f"--state takes INPUT=OUTPUT, not {bare[0]!r}")
    return dict(pair.split("=", 1) for pair in pairs)


def load(path: str, given: Mapping[str, Any]) -> ulna.Model:
    """The model, with whichever of the `loading` options the command has."""
    return ulna.load(
        path,
        backends=given["backends"].replace(",", " ").split() if given.get("backends") else None,
        threads=given.get("threads"),
        precision=given.get("precision") or "fp32",
        rounding=given.get("rounding") or "nearest",
        shapes=parse_shapes(given["shapes"]),
        state=_state(given["state"]),
    )


def load_main(path: str, given: Mapping[str, Any]) -> ulna.Model:
    """As `load`, for a command that uses only the main entry point. It warns of any others."""
    from ulna.tools.signatures import warn_of_other_signatures

    loaded = load(path, given)
    warn_of_other_signatures(loaded.imported)
    return loaded


def input_options(given: Mapping[str, Any]) -> InputOptions:
    from ulna.tools import InputOptions

    return InputOptions(
        mean=given["mean"] or (),
        std=given["std"] or (),
        bgr=given["bgr"],
        crop=given["crop"],
        values=given.get("values"),
        sample_rate=given.get("sample_rate"),
    )


def input_files(files: Sequence[str]) -> InputFiles | None:
    """Files in order, or by name if each is written `NAME=FILE`. `None` if there are none."""
    named = [file.split("=", 1) for file in files if "=" in file and not os.path.exists(file)]
    if not named:
        return list(files) or None
    if len(named) < len(files):
        raise click.UsageError("name the input for every file, or for none")
    by_name = {name: os.path.expanduser(file) for name, file in named}
    if len(by_name) < len(named):
        raise click.UsageError("an input is named twice")
    return by_name


def paths_of(files: InputFiles | None) -> list[str]:
    return list(files.values()) if isinstance(files, dict) else files or []

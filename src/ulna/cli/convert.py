"""`ulna convert`."""

from typing import Any

import click

from ulna.cli import options
from ulna.terminal import print_json, say


@click.command()
@options.model
@click.argument("destination", type=click.Path(dir_okay=False))
@click.option(
    "--backends",
    cls=options.Listing,
    metavar="A,B",
    help="For a .dot file, the backends to divide the graph among, from {backends}. Default: CpuAcc,CpuRef.",
)
@click.option("--as-imported", is_flag=True, help="For a .dot file, draw the graph as it was before simplification.")
@click.option("--signature", metavar="NAME", help="The entry point to write. Default: the main one.")
@options.shapes
@options.state
@options.as_json
def convert(path: str, destination: str, **given: Any) -> None:
    """Write a model as .armnn, .tosa or Graphviz .dot.

    The suffix of DESTINATION picks the format.
    """
    from ulna import tools
    from ulna.tools.files import refuse_overwrite

    refuse_overwrite(destination, path)
    if not given["backends"] and not destination.lower().endswith(".dot"):
        given["backends"] = "CpuRef"  # the model won't run, and loading it on CpuRef compiles nothing
    model = options.load(path, given)
    written = tools.convert(model, destination, as_imported=given["as_imported"], signature=given["signature"])
    if given["as_json"]:
        print_json({"written": [written]})
    else:
        say(f"Wrote {written}")

"""The `ulna` command. Each subcommand imports what it needs when it runs, so that `--help` is quick."""

import click

from ulna.cli import bench, compare, compile, convert, evaluate, execute, inspect, profile, run
from ulna.terminal import Command


class _Group(Command, click.Group):
    """Lists the commands in the order given, rather than alphabetically."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)


@click.group(
    "ulna",
    cls=_Group,
    commands=[
        run.run,
        inspect.inspect,
        bench.bench,
        profile.profile,
        compare.compare,
        evaluate.evaluate,
        convert.convert,
        compile.compile_model,
        execute.execute,
    ],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
@click.version_option(package_name="ulna")
def main() -> None:
    """Run, measure, convert and compile TFLite, ONNX and Arm NN models."""

"""`ulna exec`."""

import os
import sys
from collections.abc import Iterator, Sequence

import click

_SKIP_THE_DROP_INS = "EIS"
"""With one of these flags, Python ignores PYTHONPATH or doesn't import `sitecustomize`."""


def _python_flags(arguments: Sequence[str]) -> Iterator[str]:
    """The one-letter options that are for Python itself, and not for the program that it runs."""
    remaining = iter(arguments)
    for argument in remaining:
        if argument in ("-", "--") or not argument.startswith("-"):
            return
        if argument == "--check-hash-based-pycs":  # the only long option that takes a value
            next(remaining, None)
        letters = "" if argument.startswith("--") else argument[1:]
        for count, letter in enumerate(letters, 1):
            if letter in "cm":  # the program follows
                return
            if letter in "WX":  # a value follows, in this argument or the next
                if count == len(letters):
                    next(remaining, None)
                break
            yield letter


@click.command("exec", context_settings={"ignore_unknown_options": True, "allow_interspersed_args": False})
@click.argument("arguments", nargs=-1, required=True, type=click.UNPROCESSED)
def execute(arguments: tuple[str, ...]) -> None:
    """Run a Python program on Ulna instead of another engine.

    The program's imports of ONNX Runtime, LiteRT and PyArmNN get Ulna's drop-ins.
    The arguments are the same as Python's, as in `ulna exec app.py --fast` or `ulna exec -m module`.
    """
    from ulna.dropin.imports import pass_to_children

    for flag in _python_flags(arguments):
        if flag in _SKIP_THE_DROP_INS:
            raise click.UsageError(f"with -{flag}, Python would skip the drop-ins; call ulna.dropin.install() instead")
    pass_to_children()
    command = [sys.executable, *arguments]
    if os.name == "nt":  # there, `execv` returns to the shell before the program ends
        import signal
        import subprocess

        signal.signal(signal.SIGINT, lambda *_: None)  # the program gets Ctrl-C too, and decides what it means
        sys.exit(subprocess.call(command))
    os.execv(sys.executable, command)

"""`ulna eval`."""

from typing import Any

import click

from ulna.cli import options
from ulna.terminal import FILE, numbers, print_json, say

_WORST_SHOWN = 5


@click.command("eval")
@options.model
@click.argument("folder", type=click.Path(exists=True, file_okay=False))
@click.option("--truth", type=FILE, help="A file that lists the pictures and their classes, as in 'cat1.jpg,cat'.")
@options.labels
@click.option("--top", type=numbers(int, "1,5"), default="1,5", help="The values of k. Default: 1,5.")
@click.option(
    "--first-class", type=int, metavar="N", help="If classes are given by number, the model's output for class 0."
)
@click.option("--workers", type=click.IntRange(1, 1024), metavar="N", help="How many pictures to decode at once.")
@click.option("--ray", is_flag=True, help="Run on Ray Data, on the cluster at RAY_ADDRESS or a private one.")
@options.pictures
@options.loading
@options.as_json
def evaluate(path: str, folder: str, **given: Any) -> None:
    """Measure a classifier's top-k accuracy on pictures.

    FOLDER has a subfolder for each class, unless --truth lists the pictures in it.
    """
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    from ulna import tools

    if given["ray"] and not given["threads"]:
        given["threads"] = 1  # Ray already runs a worker on each CPU
    model = options.load_main(path, given)
    console, columns = Console(stderr=True), (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("Classifying", total=None)
        result = tools.evaluate(
            model,
            folder,
            options=options.input_options(given),
            progress=lambda done, total: bar.update(task, completed=done, total=total),
            **{name: given[name] for name in ("truth", "labels", "top", "first_class", "workers", "ray")},
        )
    if given["as_json"]:
        print_json(result)
        return
    say(f"{result.pictures:,} pictures: {result.preparation}")
    if result.note:
        say(result.note)
    for k, accuracy in result.accuracy.items():
        say(f"Top-{k} accuracy: {accuracy:.2%}", bold=True)
    if worst := sorted((share, label) for label, share in result.by_class.items() if share < 1)[:_WORST_SHOWN]:
        say(f"Weakest classes: {', '.join(f'{label} {share:.0%}' for share, label in worst)}")
    if result.unreadable:
        say(f"Unreadable, and not counted: {len(result.unreadable):,}", bold=True)
    for file, reason in result.unreadable.items():
        say(f"  {file} {reason}")

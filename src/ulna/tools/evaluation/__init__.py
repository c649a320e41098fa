"""Top-k accuracy over a folder of pictures."""

from __future__ import annotations

import os
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path

from ulna import checks
from ulna.errors import InputError, OptionError
from ulna.files import PathLike
from ulna.ir import Array
from ulna.native.system import SYSTEM
from ulna.runtime import Model
from ulna.runtime.model import loaded
from ulna.tools.evaluation import datasets
from ulna.tools.evaluation.classifier import Classifier
from ulna.tools.inputs.images import ImageOptions
from ulna.tools.outputs.labels import Labels, class_names


@dataclass(frozen=True)
class Evaluation:
    pictures: int
    """How many were read. Unreadable ones count neither for nor against the model."""
    accuracy: dict[int, float]
    """By k: the share of pictures whose class is among the k best guesses."""
    by_class: dict[str, float]
    """Top-1 accuracy."""
    unreadable: dict[str, str]
    preparation: str
    note: str = ""


def _on_threads(classifier: Classifier, paths: Sequence[Path], workers: int) -> Iterator[tuple[int, list[int] | str]]:
    """Each picture's index, with its guesses or why it can't be read. Threads decode a few ahead of the model."""
    with ThreadPoolExecutor(workers) as pool:

        def start_decoding(path: Path) -> Future[Array | str]:
            with SYSTEM.signals_blocked():  # the pool may start a thread
                return pool.submit(classifier.decode, path)

        lead = 2 * workers
        decoding = deque(map(start_decoding, paths[:lead]))
        for index in range(len(paths)):
            if index + lead < len(paths):
                decoding.append(start_decoding(paths[index + lead]))
            yield index, classifier.guesses(decoding.popleft().result())


def evaluate(
    model: Model,
    folder: PathLike,
    *,
    truth: PathLike | None = None,
    labels: Labels | None = None,
    top: int | Sequence[int] = (1, 5),
    first_class: int | None = None,
    options: ImageOptions | None = None,
    workers: int | None = None,
    ray: bool = False,
    progress: Callable[[int, int], object] | None = None,
) -> Evaluation:
    """Measure a classifier's accuracy on the pictures in `folder`.

    Args:
        truth: A file that lists the pictures and their classes. Without it, each subfolder is a class.
        labels: The classes' names, or a file of them. By default, those in the model's metadata.
        top: The values of k.
        first_class: If classes are given by number, the model's output for class 0.
        options: How to prepare the pictures.
        workers: How many pictures to decode at once.
        ray: Whether to run on Ray Data.
        progress: Called after each picture, with the number done and the total.
    """
    if not checks.path(folder, "folder").is_dir():
        raise InputError(f"{folder} is not a folder")
    top = [checks.whole(k, "top", 1) for k in checks.listed(top, Integral, "top", "whole numbers")]
    if not top:
        raise OptionError("top must list at least one value of k")
    workers = min(os.cpu_count() or 1, 16) if workers is None else checks.whole(workers, "workers", 1, 1024)
    checks.instance(first_class, Integral | None, "first_class", "a whole number")
    checks.instance(progress, checks.Function | None, "progress", "a function")
    classifier, note = Classifier(loaded(model), options, max(top)), ""
    count = classifier.class_count()
    names = class_names(model, count, labels)
    if truth is None:
        examples, folders = datasets.in_class_folders(Path(folder))
        if names is None and len(folders) == count and not all(map(str.isdecimal, folders)):
            names, note = folders, "The model has no labels, so the folders in sorted order are taken as its classes."
    else:
        examples = datasets.in_truth_file(Path(folder), truth)
    answers = list(map(datasets.Classes(names, count, first_class), examples))

    paths = [example.path for example in examples]
    classify = _on_threads
    if ray:
        from ulna.tools.evaluation.ray_data import on_ray

        classify = on_ray
    ranks: dict[int, int] = {}  # for each picture that was read, where its class came among the guesses
    unreadable = {}
    for done, (index, guesses) in enumerate(classify(classifier, paths, workers), 1):
        if isinstance(guesses, str):
            unreadable[str(paths[index])] = guesses
        else:
            ranks[index] = next((rank for rank, guess in enumerate(guesses) if guess in answers[index]), max(top))
        if progress:
            progress(done, len(paths))
    if not ranks:
        raise InputError(f"none of the {len(paths)} pictures can be read: {paths[0]} {unreadable[str(paths[0])]}")

    seen = Counter(examples[index].label for index in ranks)
    right = Counter(examples[index].label for index, rank in ranks.items() if rank == 0)
    return Evaluation(
        len(ranks),
        {k: sum(rank < k for rank in ranks.values()) / len(ranks) for k in sorted(top)},
        {label: right[label] / seen[label] for label in sorted(seen)},
        dict(sorted(unreadable.items())),
        str(classifier.reader),
        note,
    )

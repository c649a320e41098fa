"""Evaluation on Ray Data."""

from __future__ import annotations

import json
import logging
import os
import pickle
import site
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import lru_cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ulna.errors import OptionError, RunError
from ulna.tools.evaluation.classifier import Classifier

_BATCH = 32
_PRIVATE = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system: listen on loopback only
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # or Ray would copy the working folder to its workers
}


@contextmanager
def _environment(variables: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            del os.environ[name]
        os.environ.update(before)


@contextmanager
def _cluster(workers: int) -> Iterator[Any]:
    """The caller's cluster, or the one at RAY_ADDRESS, or else a private one on this machine."""
    if "ray" in sys.modules and sys.modules["ray"].is_initialized():
        yield sys.modules["ray"]
        return
    with ExitStack() as stack:
        settings: dict[str, Any] = {}
        variables = {}
        if os.environ.get("RAY_ADDRESS", "local") == "local":
            # Even with reporting off, Ray asks the clouds' metadata servers where it runs, unless it finds this file.
            home = stack.enter_context(tempfile.TemporaryDirectory())
            Path(home, "ray_bootstrap_config.yaml").write_text("{}")
            variables = _PRIVATE | {"HOME": home, "PYTHONUSERBASE": site.getuserbase()}
            settings = {"address": "local", "num_cpus": workers, "include_dashboard": False}
        with _environment(variables):
            import ray.data

            logging.getLogger("ray.data").setLevel(logging.ERROR)
            ray.data.DataContext.get_current().enable_progress_bars = False
            stack.callback(ray.shutdown)
            try:
                ray.init(logging_level=logging.ERROR, log_to_driver=False, **settings)
            except Exception as error:  # some of Ray's are bare Exceptions
                raise RunError(f"Ray didn't start: {error}") from error
        yield ray


@lru_cache(maxsize=1)
def _loaded(classifier: bytes) -> Classifier:
    """A worker compiles the model once, for all of its batches."""
    return pickle.loads(classifier)


def _classify(batch: Mapping[str, Any], pickled: bytes) -> dict[str, Any]:
    classifier = _loaded(pickled)
    decoded = (classifier.decode(os.fsdecode(path)) for path in batch["path"])
    return {"index": batch["index"], "guesses": [json.dumps(classifier.guesses(each)) for each in decoded]}


def on_ray(classifier: Classifier, paths: Sequence[Path], workers: int) -> Iterator[tuple[int, list[int] | str]]:
    """Each picture's index and guesses, in any order. Every node must see the files at the same paths."""
    if not find_spec("ray"):
        raise OptionError("evaluation on Ray needs the package ray; install Ulna's 'ray' extra")
    with _cluster(workers) as ray:
        rows = [{"index": index, "path": os.fsencode(path.absolute())} for index, path in enumerate(paths)]
        dataset = ray.data.from_items(rows, override_num_blocks=-(-len(rows) // _BATCH))
        for row in dataset.map_batches(_classify, batch_size=_BATCH, fn_args=(pickle.dumps(classifier),)).iter_rows():
            yield int(row["index"]), json.loads(row["guesses"])

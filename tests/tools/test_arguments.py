"""An argument of the wrong type is an `ulna.Error`."""

import inspect

import numpy as np
import pytest

import ulna
from tests.support.commands import INT8, NAMES, SEVEN
from ulna import tools

SAMPLES = SEVEN.parent / "samples"
FLAGS = {"ray", "as_imported", "bgr", "crop"}


def calls(model):
    """Each public function, with arguments that work."""
    return [
        (ulna.load, {"source": INT8}),
        (tools.InputOptions, {}),
        (tools.read_inputs, {"model": model, "inputs": SEVEN}),
        (tools.run, {"model": model, "inputs": SEVEN}),
        (tools.inspect, {"model": model}),
        (tools.bench, {"model": model, "seconds": 0}),
        (tools.profile, {"model": model, "runs": 1}),
        (tools.evaluate, {"model": model, "folder": SAMPLES}),
        (tools.convert, {"model": model, "destination": "a.dot"}),
        (tools.compile_model, {"model": model, "stem": "a"}),
        (tools.compare, {"source": INT8}),
    ]


@pytest.mark.parametrize("wrong", [object(), -1j, {None: 1}], ids=["object", "number", "dict"])
def test_every_argument_is_checked(here, digits, wrong):
    for function, arguments in calls(digits):
        for name in inspect.signature(function).parameters.keys() - FLAGS:
            with pytest.raises(ulna.Error):
                function(**arguments | {name: wrong})


def test_one_number_or_an_array_stands_for_a_list(digits):
    options = tools.InputOptions(mean=127.5, std=np.array([127.5]))
    assert tools.evaluate(digits, SAMPLES, top=1, labels=np.array(NAMES), options=options).accuracy == {1: 1.0}

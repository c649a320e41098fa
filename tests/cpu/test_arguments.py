"""Kernel arguments go by name."""

import numpy as np
import pytest

from ulna.backends.contract import Options
from ulna.backends.cpu.lower.lowering import Lowering, table
from ulna.jit.targets import TARGETS
from ulna.native.kernel import ADDRESS, NUMBER

COUNTER, SIZES = table([2]), table([4, 8])


class Counting:
    @property
    def layout(self):
        return {"counter": ADDRESS, "sizes": ADDRESS, "tensors": NUMBER}


def added(**arguments):
    lowering = Lowering(TARGETS["generic"], Options(), allow_fma=False)
    lowering.add(Counting(), 1, arguments, 1)
    return lowering.program.steps[0].arguments


def test_arguments_take_the_order_of_the_layout():
    assert added(tensors=2, sizes=SIZES, counter=COUNTER) == [COUNTER, SIZES, 2]


@pytest.mark.parametrize(
    ("arguments", "culprit"),
    [
        ({"sizes": SIZES}, "tensors"),
        ({"sizes": SIZES, "tensors": 2, "rows": 1}, "rows"),
        ({"sizes": 4, "tensors": 2}, "sizes"),
        ({"sizes": SIZES, "tensors": np.array(2)}, "tensors"),
    ],
)
def test_a_mismatch_names_the_argument(arguments, culprit):
    with pytest.raises(TypeError, match=culprit):
        added(counter=COUNTER, **arguments)

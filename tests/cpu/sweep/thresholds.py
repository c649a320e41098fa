"""Leading small graphs down the paths that only large models take."""

import math
from contextlib import ExitStack, contextmanager
from unittest import mock

from tests.cpu.sme2_cases import always_on_the_unit


def _choices(dice):
    """Each is one path's thresholds, by their names within `ulna.backends.cpu`."""
    return [
        {"plan.MIN_TASK_NANOSECONDS": 0.01, "plan.MIN_THREADED_NANOSECONDS": 0},
        {"backend._LARGE_WEIGHT_BYTES": 0},
        {"matmul.sparse.lowering._MARGIN": -math.inf},
        {"passes.reordering._LARGE_REDUCTION": 64},
        {"passes.batches._CACHED_BYTES": dice.pick(1000, 20_000)},
        {"passes.score_blocks._LARGE_BYTES": 2000, "passes.score_blocks._BLOCK_BYTES": 1000},
        {
            "passes.row_bands.UNCACHED_BYTES": 1,
            "passes.row_bands.FREE_UNCACHED_BYTES": 1,
            "passes.row_reach.MANY_ROWS": 1,
            "passes.band_chain.BAND_BYTES": dice.pick(4000, 24_000, 60_000),
            "passes.band_chain.MAX_WASTE": 1,
        },
    ]


@contextmanager
def as_if_large(dice):
    """Each path is opened two times in three."""
    with ExitStack() as patches:
        for thresholds in _choices(dice):
            for name, value in thresholds.items() if dice.between(0, 2) else ():
                patches.enter_context(mock.patch(f"ulna.backends.cpu.{name}", value))
        if dice.between(0, 2):
            patches.enter_context(always_on_the_unit())
        yield

import random

import pytest

from tests.memory.test_planning import collide, random_blocks
from ulna.extents import Symbols, evaluator
from ulna.memory import ALIGNMENT, Block
from ulna.memory.free_sizes import plan_free_arena


@pytest.mark.parametrize("keeps_centres", [False, True])
def test_live_blocks_overlap_at_no_size(keeps_centres):
    for seed in range(30):
        rng, symbols = random.Random(seed), Symbols([5, 9])
        height, width = symbols.extents
        factors = [1, height, width, height * width, width * width]
        blocks = [Block(block.size * rng.choice(factors), block.first, block.last) for block in random_blocks(seed)]
        plan = plan_free_arena(blocks, "offset-packing", keeps_centres)
        evaluate = evaluator(symbols, [[block.size for block in blocks], plan.offsets, plan.size])
        for values in (5, 9), (2, 2), (300, 3), (3, 300):
            sizes, offsets, arena_bytes = evaluate(values)
            fitted = [Block(size, block.first, block.last) for size, block in zip(sizes, blocks, strict=True)]
            assert not collide(fitted, offsets)
            for offset, size in zip(offsets, sizes, strict=True):
                assert offset % ALIGNMENT == 0
                assert 0 <= offset <= arena_bytes - size


def test_a_centred_block_stays_centred_at_other_sizes():
    symbols = Symbols([4])
    (rows,) = symbols.extents
    blocks = [Block(1024 * rows, 0, 0), Block(256 * rows, 1, 1)]
    plan = plan_free_arena(blocks, "offset-packing", keeps_centres=True)
    assert evaluator(symbols, plan.offsets)([100]) == [0, (102_400 - 25_600) // 2]

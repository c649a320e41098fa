"""Matrix products, and every convolution that isn't depthwise or Winograd's.

One kernel, `Gemm`, computes `y[M, N] = x[M, K] @ w[K, N]` a register tile at a time:

                        w: a block of columns
                       ┌───┬───┬───┐
                     K │   │▒▒▒│   │        for each chunk of tiles:     its rows of x stay in the cache
             K         └───┴───┴───┘          for each block:            and so do these weights
        ┌─────────┐    ┌───┬───┬───┐            for each tile in the chunk:
      M │▒▒▒▒▒▒▒▒▒│    │   │███│   │              accumulators = bias
        │         │    │   │   │   │              for each offset along K: accumulate
        └─────────┘    └───┴───┴───┘              run the epilogue, and store
        x: a tile of rows    y

A row of x is one output pixel's window, and is never gathered. The kernel reads where each row starts from one table,
and the offsets along K from another, so 1×1, strided, dilated and 3-D windows are the same code.

What happens inside a tile is up to a `Microkernel`. To add one, write its module and list it in `choice.py`.

    problem.py      what to compute             accumulation.py   the instruction, zero points and bias
    microkernel.py  the interface               packing.py        constant weights, in the order of reading
    gemm.py         the loops above             tables.py         all that follows from the extents
    choice.py       the microkernel and tile    lowering.py       a call of the kernel
    layer.py        a layer's whole product     block_packing.py  weights that are quantized in blocks
    spacing.py      evenly spaced rows          outliers.py       weights that are too large for a byte

Arm's matrix unit has a kernel of its own, in `unit/`, which reads the same weights and tables. So have
weights that are mostly zeros, in `sparse/`.
"""

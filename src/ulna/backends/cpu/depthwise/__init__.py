"""Depthwise convolution, where each channel has a filter of its own.

There is no sum over channels, so a matrix kernel would waste all lanes but one. Here the lanes are channels
(`block.py`), a tile is a few rows of neighbouring pixels (`tile.py`), and the window is unrolled. `kernel.py` emits
that, `choice.py` picks the sizes that suit a layer and a target, `packing.py` lays out the weights, and `lowering.py`
adds the step.
"""

"""Float32 products whose constant weights are mostly zeros, as pruning leaves them.

Pruned zeros are scattered, so a vector of channels is hardly ever all zero. The lanes have to lie along the rows of x,
which are pixels: then one weight meets whole vectors, and a zero costs nothing. Tensors stay channels-last, and a
*panel* of a few vectors of pixels is transposed on its way into the first-level cache, and back on its way out:

       x[pixel, k]  ──transpose──>  panel[k, pixel]

       for each channel:
           for k, weight in the channel's list:       only the weights that aren't zero
               sums[channel, :] += weight * panel[k, :]

       sums[channel, pixel]  ──transpose, epilogue──>  y[pixel, channel]

For a convolution, K runs over the whole window. A K that is too long for the cache is cut into *slices*, and the sums
wait in memory from one slice to the next.

Zero times an infinity is NaN. So the transposition watches for numbers that aren't finite, and a panel that has one
gets the products of the zeros too.

8-bit layers stay dense. Their instructions take four neighbours along K at once, and few such groups are all zero.

    shape.py     the sizes of panels and slices, and their cost      kernel.py     the loops above
    packing.py   the lists, in bundles                               lowering.py   whether it pays, and the step
"""

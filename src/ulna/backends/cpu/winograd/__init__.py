"""Winograd's method: a convolution with up to four times fewer multiplications.

Two outputs of a 3-tap filter g take six multiplications directly, and four like this:

    m0 = (x0 - x2) * g0                    y0 = m0 + m1 + m2
    m1 = (x1 + x2) * (g0 + g1 + g2) / 2    y1 = m1 - m2 - m3
    m2 = (x2 - x1) * (g0 - g1 + g2) / 2
    m3 = (x1 - x3) * g2

Each line on the left is a *point*. Its filter side is computed at load. Summed over channels, a point is an ordinary
matrix product. In two dimensions, a *tile* of 4×4 outputs takes 36 points in place of 144 multiplications:

    6×6 pixels --input transform--> 36 planes --36 matrix products--> 36 planes --output transform--> 4×4 pixels

The planes are several times as large as the image, so tiles go through a cache-sized *band* at a time.

In floats the method has a catch. x1 and x2 reach both outputs above, but larger tiles also add pixels into outputs
whose windows don't hold them, and count on their cancelling. That leaves their rounding error behind, and an infinity
doesn't cancel at all. So `choice` refuses the layers in which no such error is tolerable, and `kernels` computes by
direct sums each tile in which it wouldn't be negligible. On integers every step is exact.
Transformed bytes need 16 bits, and so an instruction of half the speed, which leaves them half of the gain.
"""

"""What the names of CpuAcc's kernels mean. Other backends name each kernel after its op."""

from collections.abc import Iterable

MEANINGS = {
    "gemm": "A matrix product: a convolution or a dense layer, with its bias, activation and requantization",
    "gemm_byte_pairs": "An 8-bit matrix product on a CPU that has no dot-product instruction",
    "gemm_half_vectors": "A matrix product whose output channels fill only half of a vector",
    "gemm_integer_blocks": "A matrix product with weights in blocks, on rows that were rounded to 8 bits",
    "gemm_lane_dots": "An 8-bit matrix product with Arm's dot-product instruction",
    "gemm_mmla": "A matrix product with Arm's matrix instructions",
    "gemm_small_n": "A matrix product with few output channels",
    "gemm_sme": "A matrix product on Arm's SME2 matrix unit",
    "gemm_sparse": "A float matrix product that skips the zeros of pruned weights",
    "gemm_transposed": "A few rows times a transposed matrix that is computed at run time",
    "gemm_unpacked": "A few rows times a matrix that is computed at run time",
    "gemm_widened_blocks": "A float matrix product with weights in blocks",
    "gemm_zero_skipping": "One row after a ReLU times a matrix, skipping the weights of its zeros",
    "nonzeros": "Lists a row's values that aren't zero, for the matrix product after it",
    "depthwise": "A convolution that filters each channel by itself",
    "winogradtiles": "Lists the tiles for Winograd's method",
    "winogradinput": "Transforms the input for Winograd's method, which needs fewer products",
    "winogradoutput": "Turns the products of Winograd's method into the output",
    "loopnest": "Elementwise arithmetic or a copy",
    "halo": "Fills the padding around the input of a convolution or a pool",
    "shortcopies": "A few short copies, such as those of a streaming model's state",
    "reduction": "Sums or extremes over axes or windows, as in pooling, softmax and normalization",
    "fewterms": "A reduction or a pool of only a few terms",
    "shortsearch": "The position of the extreme among a few values, such as a pixel's best class",
    "runningsums": "A cumulative sum",
    "setcursor": "Starts a loop that takes part of a tensor at a time: a band of rows, a few images or one time step",
    "nextpart": "Moves such a loop on to its next part",
    "clearrows": "Pads a band of rows at the top or bottom of its image",
    "attention": "Attention's scores, softmax and weighted sum in one pass",
    "rotary": "Rotary position embedding",
    "fft": "A Fourier transform",
    "insertionsort": "Finds the best few elements of each row",
    "mergesort": "Sorts each row, or finds many of its best elements",
    "randombits": "Generates random numbers",
    "nextposition": "Reserves the next part of a random stream",
    "rangescale": "Finds a tensor's range, to quantize it at run time",
    "quantizeblocks": "Rounds rows to 8 bits, a block at a time",
    "suppression": "Non-max suppression of overlapping boxes",
}


def explained(kernels: Iterable[str]) -> dict[str, str]:
    used = set(kernels)
    return {name: meaning for name, meaning in MEANINGS.items() if name in used}

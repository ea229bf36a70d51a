"""What cuBLAS and cuDNN make of their arguments, in NumPy."""

import numpy as np


def blas_matrices(memory, dtype, leading, batch_stride, count, rows, columns, transposed=False):
    """A batch stored by columns, as a view of the bytes `memory`. NumPy refuses one that runs past them."""
    if transposed:
        return blas_matrices(memory, dtype, leading, batch_stride, count, columns, rows).swapaxes(1, 2)
    assert leading >= rows and batch_stride >= 0
    strides = [step * dtype.itemsize for step in (batch_stride, 1, leading)]
    return np.ndarray((count, rows, columns), dtype, memory, strides=strides)


def _operand(array, tf32):
    """TF32 at its worst: the low bits are cut off, and not rounded."""
    wide = np.ascontiguousarray(array, np.float32)
    return (wide.view(np.uint32) & 0xFFFFE000).view(np.float32) if tf32 else wide


def blas_multiply(alpha, a, b, beta, c, bias=None, activation="", tf32=False):
    assert a.dtype == b.dtype and c.dtype in (a.dtype, np.float32) and not (tf32 and a.dtype != np.float32)
    with np.errstate(all="ignore"):
        x = np.float32(alpha) * (_operand(a, tf32) @ _operand(b, tf32))
        x = x + np.float32(beta) * c.astype(np.float32) if beta else x
        x = x if bias is None else x + bias.astype(np.float32)[:, None]
        gelu = 0.5 * x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))
        c[...] = {"": x, "relu": np.maximum(x, 0), "tanh_gelu": gelu}[activation]


def convolve(image, weights, result, pads, strides, dilations, groups, transposed, tf32):
    """Transposed, it runs the same windows backwards: from the small side, `image`, to the large one."""
    large, small = (result, image) if transposed else (image, result)
    assert large.ndim in (4, 5) and weights.shape[:2] == (small.shape[1], large.shape[1] // groups)
    margins = [(0, 0), (0, 0), *((pad, pad) for pad in pads)]
    padded = np.pad(np.zeros(large.shape, np.float32) if transposed else _operand(large, tf32), margins)
    spans = (np.array(weights.shape[2:]) - 1) * dilations + 1
    assert small.shape[2:] == tuple((padded.shape[2:] - spans) // strides + 1)
    totals = _operand(small, tf32) if transposed else np.zeros(small.shape, np.float32)

    def grouped(array, axis):
        return array.reshape(*array.shape[:axis], groups, -1, *array.shape[axis + 1 :])

    for tap in np.ndindex(weights.shape[2:]):
        steps = zip(np.multiply(tap, dilations), strides, small.shape[2:], strict=True)
        met = grouped(padded, 1)[..., *(slice(at, at + step * (n - 1) + 1, step) for at, step, n in steps)]
        taps, sums = grouped(_operand(weights, tf32)[..., *tap], 0), grouped(totals, 1)
        if transposed:
            met += np.einsum("ngm...,gmc->ngc...", sums, taps)
        else:
            sums += np.einsum("ngc...,gmc->ngm...", met, taps)
    inside = (slice(pad, pad + n) for pad, n in zip(pads, large.shape[2:], strict=True))
    result[...] = padded[..., *inside] if transposed else totals

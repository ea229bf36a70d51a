"""What cuBLAS makes of its arguments, in NumPy."""

import numpy as np


def blas_matrices(memory, dtype, leading, batch_stride, count, rows, columns, transposed=False):
    """A batch stored by columns, as a view of the bytes `memory`. NumPy refuses one that runs past them."""
    if transposed:
        return blas_matrices(memory, dtype, leading, batch_stride, count, columns, rows).swapaxes(1, 2)
    assert leading >= rows and batch_stride >= 0
    strides = [step * dtype.itemsize for step in (batch_stride, 1, leading)]
    return np.ndarray((count, rows, columns), dtype, memory, strides=strides)


def blas_multiply(alpha, a, b, beta, c):
    assert a.dtype == b.dtype and c.dtype in (a.dtype, np.float32)
    with np.errstate(all="ignore"):
        product = np.float32(alpha) * (a.astype(np.float32) @ b.astype(np.float32))
        c[...] = product + np.float32(beta) * c.astype(np.float32) if beta else product

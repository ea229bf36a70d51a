"""Our CUDA kernels, against cuBLAS, through CuPy."""

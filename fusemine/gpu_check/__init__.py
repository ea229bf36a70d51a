"""`make gpu-check`: proves and measures the CUDA path on a GPU host that has little but CuPy."""

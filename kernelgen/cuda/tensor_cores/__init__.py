"""Matmuls, convolutions and attention with `mma.sync`, for float16, bfloat16 and TF32."""

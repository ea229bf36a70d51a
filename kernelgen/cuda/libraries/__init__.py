"""Plans that leave a group's products to cuBLAS or cuDNN."""

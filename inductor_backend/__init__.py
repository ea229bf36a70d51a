"""The targets `inductor_cpu` and `inductor_cuda`: PyTorch's compiler makes both sides of each label."""

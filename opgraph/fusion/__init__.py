"""Groups of ops: their families, legality, keys, and the samples made of them."""

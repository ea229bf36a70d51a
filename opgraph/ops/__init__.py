"""The op table, and what its rows are made of: tensors, shapes, geometries and NumPy references."""

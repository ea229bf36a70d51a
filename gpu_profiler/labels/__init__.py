"""Labels, and the formats that store them."""

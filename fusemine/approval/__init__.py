"""How a reviewer's decisions reach the library."""

"""Makes one result serve every x86-64 CPU."""

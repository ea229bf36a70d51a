"""What later measurements say of rules that were decided on."""

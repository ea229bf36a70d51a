"""A user's workspace, and the data that comes with fusemine."""

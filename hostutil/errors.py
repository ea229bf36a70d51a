"""The errors that users see as a message, without a traceback."""


class FusemineError(Exception):
    """Bad input or a missing tool. The message says where, what, and what to do."""


class ModelError(FusemineError):
    """A file or a model that cannot be imported."""

"""The error that users see as a message, without a traceback."""


class FusemineError(Exception):
    """Bad input or a missing tool. The message says where, what, and what to do."""

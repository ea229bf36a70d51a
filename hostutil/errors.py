"""The errors that users see as a message, without a traceback."""

import errno

NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
"""A full disk, a quota or a limit on the size of files."""


class FusemineError(Exception):
    """Bad input or a missing tool. The message says where, what, and what to do."""


class ModelError(FusemineError):
    """A file or a model that cannot be imported."""

"""What can go wrong with a remote object. Each message has its URL, and no secret."""

from __future__ import annotations

from mdpipe._plan.errors import Fatal


class RemoteError(OSError):
    """A fault of the store, and so no sign that the data is damaged."""


class Missing(RemoteError, FileNotFoundError):
    pass


# These end the run in every error mode: skipping rows would hide that all of them are being lost.
class Refused(RemoteError, PermissionError, Fatal):
    pass


class Changed(RemoteError, Fatal):
    pass


class Unavailable(RemoteError, Fatal):
    pass

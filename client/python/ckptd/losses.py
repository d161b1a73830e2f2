"""The name under which the extension calls `warn`."""

from ckptd._session.exit_status import warn

__all__ = ["warn"]

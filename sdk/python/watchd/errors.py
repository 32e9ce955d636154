"""What can go wrong, grouped by what you can do about it."""


class WatchdError(Exception):
    """A call could not give a proved answer. Go by the class: the messages may change."""


class NotOwner(WatchdError):
    """This member does not own the key. Ask `owner`, or try again if that is None."""

    def __init__(self, message: str, owner: str | None = None) -> None:
        super().__init__(message)
        self.owner = owner


class TryAgain(WatchdError):
    """Deny for now, or try again later."""


class Stale(TryAgain):
    """The copy could not be proved as fresh as the read asked."""


class LeaseLapsed(TryAgain):
    """This member cannot reach the coordinators. It joins again by itself."""


class Unavailable(TryAgain):
    """The cluster or its source made no headway in time."""


class InvalidRequest(WatchdError, ValueError):
    """An argument is wrong. Fix it as the message says."""


class NeedsFix(WatchdError):
    """Trying again will not help until someone has fixed what the message names."""


class Denied(NeedsFix):
    """The token or the certificate authority is missing or wrong, or does not grant this."""


class BadTable(NeedsFix):
    """The table is not published, or cannot be watched as it is."""


class BadRow(NeedsFix):
    """A row does not fit its type. Only the reads that give that row fail."""


class LoaderFailed(NeedsFix):
    """Your look-aside loader raised an exception, or returned the wrong thing."""


class Closed(NeedsFix):
    """The handle has been closed, or its client has."""


class Forked(NeedsFix):
    """The handle was opened before this process was forked. Connect after the fork."""

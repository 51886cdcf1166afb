"""Failures that a user can act on. Each message names its cause and is shown as it is."""


class BadTrace(ValueError):
    """Bytes that are not OTLP traces."""


class NoTrace(BadTrace):
    """A file of another kind, as against a trace file that is damaged."""


class TooLarge(BadTrace):
    """More bytes than the limit, counted after inflating."""


class Unavailable(RuntimeError):
    """The request was sound but cannot be served now. The sender should try again."""


class CannotStart(RuntimeError):
    """Something that the server needs is missing or taken."""

"""The package's own exception."""


class Unsupported(NotImplementedError):
    """The implementation that a call names cannot serve it. The message says why."""

    __module__ = "jaxdnn"

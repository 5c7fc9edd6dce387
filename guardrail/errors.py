"""The errors that LatentGuard raises on purpose. None of their messages holds a prompt or a reply."""


class GuardError(Exception):
    """A request could not be guarded. Also the base of every other error here."""


class PolicyError(GuardError, ValueError):
    """A policy, one of its files or a fitted file can't be used."""


class ModelError(GuardError):
    """The model can't be loaded or can't be guarded."""


class InputError(GuardError, ValueError):
    """A prompt, an option or a data file can't be used."""


class AuditError(GuardError):
    """An audit event could not be written or read."""

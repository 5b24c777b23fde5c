"""Exceptions for errors that the user can correct."""


class InputError(ValueError):
    """An invalid path, file, option or setting. The command line prints its message without a traceback."""


class NoLabelsError(InputError):
    """A dataset directory contains no annotations."""


class UnreadableImageError(InputError):
    """One image cannot be decoded. Callers may skip it and continue with the others."""

"""Errors that a user can act on. The command line prints them without a traceback."""


class VidrayError(Exception):
    """An error whose message states the cause and, if there is one, an error hint.

    Each item of `args` is one line of the message. The command line escapes a newline within an
    item, since the newline may come from a file name.
    """

    @property
    def lines(self) -> list[str]:
        return list(map(str, self.args))

    def __str__(self) -> str:
        return "\n".join(self.lines)


class DecodeError(VidrayError):
    """A video or image cannot be read."""


class DatasetError(VidrayError):
    """A manifest, directory or annotation file is missing, malformed or ambiguous."""


class StoreError(VidrayError):
    """A store or its index is missing, corrupt or incompatible with the request."""


class ModelError(VidrayError):
    """A model cannot be loaded, or does not support the request."""


class RecipeError(VidrayError):
    """A training recipe is missing or invalid."""

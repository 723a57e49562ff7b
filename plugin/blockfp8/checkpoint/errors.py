class CheckpointError(ValueError):
    """A checkpoint that cannot be used as it is. The message names the cause."""


class NoHeaders(CheckpointError):
    """The tensors cannot be seen from here. vLLM may still have a way to load them."""


class LeavesFolder(NoHeaders):
    """A file is a link to somewhere else, so we do not read it."""

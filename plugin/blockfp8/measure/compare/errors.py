class CompareError(RuntimeError):
    """A comparison that cannot be made. The message names the cause."""

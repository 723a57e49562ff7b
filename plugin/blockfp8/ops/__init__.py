"""The public operations, on whichever backend is best."""

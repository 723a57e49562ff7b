"""Checks and times the kernels. Needs only torch and Triton."""

"""Holds kernels to the definition: the cases, their subprocess, and the start-up verdicts."""

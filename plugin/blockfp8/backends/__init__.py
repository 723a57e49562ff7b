"""Implementations of the quantizer and the GEMM, and the choice among them."""

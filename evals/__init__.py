"""Accuracy and serving speed, measured on real `vllm serve` processes."""

"""What a checkpoint says about its own quantization."""

"""What the bytes of a quantized tensor mean."""

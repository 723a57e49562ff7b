"""Sample text, for `compare` to score and for `convert` to calibrate on."""

"""What the simulator does in Python: it runs on the host the ops that come without PTX."""

"""One stream's tokens and output."""

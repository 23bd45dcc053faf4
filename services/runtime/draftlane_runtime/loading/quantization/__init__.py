"""Published quantized checkpoints: a file for each format."""

"""The files that users give to commands."""

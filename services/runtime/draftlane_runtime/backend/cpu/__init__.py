"""Backend in C."""

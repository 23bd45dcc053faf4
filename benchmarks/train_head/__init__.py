"""Trains a small DSpark head on a target's own replies. It uses transformers and torch, and none of our kernels."""

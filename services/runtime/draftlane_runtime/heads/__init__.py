"""Drafters that read the target's features: DFlash, DSpark and EAGLE-3."""

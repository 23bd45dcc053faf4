"""JSON schemas: what a grammar can enforce of one, which types it allows, and the check of what is left."""

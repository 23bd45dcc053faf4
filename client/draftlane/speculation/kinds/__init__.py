"""The kinds of drafter, a file for each. Everything else sees them only through `DrafterKind`."""

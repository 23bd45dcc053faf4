"""Which drafts each lane gets."""

"""Which lanes run, and where."""

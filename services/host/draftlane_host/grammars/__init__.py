"""Grammars in a service. llguidance runs only in worker processes, one for each grammar, so it can harm no service."""

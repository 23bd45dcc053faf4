"""Trains heads: once, from prompts, or all the time, from the traffic that opts in."""

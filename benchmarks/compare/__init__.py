"""Draftlane beside other engines, on the same weights, cores and prompts. See docs/performance.md."""

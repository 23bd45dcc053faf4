"""What drafting costs, what it is likely to yield, and how much to buy.

Nothing here does I/O or reads a clock. See docs/pricing-internals.md.
"""

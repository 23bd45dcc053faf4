"""The parts that families build their networks from. Each records its own operations."""

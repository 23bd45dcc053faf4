"""Each peer runs in a process of its own, which may not have Draftlane installed."""

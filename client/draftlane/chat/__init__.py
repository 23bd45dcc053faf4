"""Plain types for a request's messages, tools and schemas."""

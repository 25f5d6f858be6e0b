"""Conversations and tools: templates on the way in, and reply parsers on the way out. Pure."""

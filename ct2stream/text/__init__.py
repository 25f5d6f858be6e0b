"""Tokens to text and text to tokens. Nothing here starts a thread or calls the engine."""

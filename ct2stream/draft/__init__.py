"""Speculative decoding: guessing a reply's next tokens, and deciding how many to check."""

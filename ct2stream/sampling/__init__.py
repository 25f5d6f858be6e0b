"""Choosing a token from logits: penalties, masks and the seeded draw. Pure."""

"""The runner for everything else: each call writes whole replies, on one of a few workers."""

"""Constrained decoding: turning schemas, patterns and tools into grammars, and token masks."""

"""Constraints: turning schemas, patterns and tools into grammars, and following those."""

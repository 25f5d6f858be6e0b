"""Each wire protocol: its requests, declared, and its translation of the library's events."""

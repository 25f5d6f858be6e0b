"""The runner for use without paged attention. Each call writes whole replies, on one worker."""

"""From an accepted request to its tokens: the only code that makes the engine generate."""

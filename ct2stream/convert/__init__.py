"""Finding, converting, caching and opening models."""

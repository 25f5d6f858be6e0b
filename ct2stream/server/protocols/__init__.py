"""The wire protocols. Each declares its requests, and formats the library's events as replies."""

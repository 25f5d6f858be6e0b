"""Turning tokens into text, and text into tokens. Pure."""

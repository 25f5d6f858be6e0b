"""Guessing what a reply will say next, and judging how much of a guess is worth checking."""

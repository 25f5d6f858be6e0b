"""Guessing what a reply will say next, and checking the guess when that pays."""

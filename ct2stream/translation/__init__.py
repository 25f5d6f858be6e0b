"""Translating whole documents: taking one apart into sentences, and putting it together again."""

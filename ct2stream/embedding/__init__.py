"""Embedding and reranking: from texts to the rows of short calls, and from those to vectors."""

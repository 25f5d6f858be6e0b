"""Embedding and reranking: tokenizing texts, batching them, and pooling their hidden states."""

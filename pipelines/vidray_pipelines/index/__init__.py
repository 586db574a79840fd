"""Embedding a store's frames, and serving the vectors from a pool of actors."""

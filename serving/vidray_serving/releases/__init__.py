"""Releases: the versions of the model, store and index that are served together."""

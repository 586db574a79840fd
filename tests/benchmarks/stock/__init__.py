"""Baseline scripts that use third-party libraries directly. Each prints one JSON document."""

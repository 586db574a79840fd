"""Conversion of stored JPEGs to model inputs."""

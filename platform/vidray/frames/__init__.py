"""Decoding and sampling the frames of videos and images."""

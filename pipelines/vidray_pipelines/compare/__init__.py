"""Comparing frame selectors on the same questions."""

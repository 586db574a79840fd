"""Evidence images and contact sheets."""

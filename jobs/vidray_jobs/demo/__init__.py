"""`vidray demo`: every pipeline stage on a few real clips, with the pretrained models."""

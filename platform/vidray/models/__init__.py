"""Single-device implementations of the SeViT and VIOLETv2 models."""

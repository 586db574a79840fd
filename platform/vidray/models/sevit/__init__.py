"""SeViT: frame retrieval followed by generation, trained end to end."""

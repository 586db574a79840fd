# MSRVTT-MC has only a test split: train for retrieval, then `evaluate --task choice`.
# The 9k split of 1k-A contains most MSRVTT-MC clips, so this recipe trains on `msrvtt-caption`.
extends: violet-msrvtt-retrieval
benchmark: msrvtt-caption

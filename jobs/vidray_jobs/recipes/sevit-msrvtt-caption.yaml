extends: sevit-msvd-caption
benchmark: msrvtt-caption
batch_size: 32

extends: violet-msrvtt-caption
benchmark: msvd-caption

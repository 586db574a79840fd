extends: violet-msrvtt-retrieval
benchmark: lsmdc-retrieval
epochs: 5

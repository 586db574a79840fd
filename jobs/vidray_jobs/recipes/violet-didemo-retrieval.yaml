extends: violet-msrvtt-retrieval
benchmark: didemo
batch_size: 128
micro_batch_size: 16
model:
  max_input_tokens: 100

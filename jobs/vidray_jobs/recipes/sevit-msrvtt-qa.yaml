extends: sevit-fid
benchmark: msrvtt-qa
batch_size: 32
model:
  max_input_tokens: 32
  max_output_tokens: 10

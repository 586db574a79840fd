extends: sevit-fid
benchmark: ivqa
model:
  max_input_tokens: 32
  max_output_tokens: 10

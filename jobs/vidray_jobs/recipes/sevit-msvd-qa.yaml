extends: sevit-fid
benchmark: msvd-qa
model:
  max_input_tokens: 32
  max_output_tokens: 10

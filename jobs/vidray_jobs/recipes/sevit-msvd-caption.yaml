extends: sevit-fid
task: caption
benchmark: msvd-caption
model:
  max_input_tokens: 10
  max_output_tokens: 32

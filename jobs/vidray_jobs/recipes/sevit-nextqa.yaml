extends: sevit-fid
task: choice
benchmark: nextqa
model:
  max_input_tokens: 64
  max_output_tokens: 16

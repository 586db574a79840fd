extends: sevit-tgif-frame
task: choice
benchmark: tgif-action
model:
  max_input_tokens: 64

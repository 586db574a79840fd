extends: violet-finetune
task: choice
benchmark: tgif-action
epochs: 56
model:
  choice: digits
  max_input_tokens: 99

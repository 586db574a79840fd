extends: violet-finetune
task: choice
benchmark: lsmdc-mc
model:
  choice: matching
  max_input_tokens: 25

extends: violet-finetune
benchmark: msrvtt-qa
epochs: 8
model:
  max_input_tokens: 24

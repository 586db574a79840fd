extends: violet-finetune
benchmark: msvd-qa
model:
  max_input_tokens: 24

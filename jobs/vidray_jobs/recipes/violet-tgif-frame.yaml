extends: violet-finetune
benchmark: tgif-frame
model:
  max_input_tokens: 24

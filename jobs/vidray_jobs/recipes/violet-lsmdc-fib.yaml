extends: violet-finetune
benchmark: lsmdc-fib
model:
  max_input_tokens: 25

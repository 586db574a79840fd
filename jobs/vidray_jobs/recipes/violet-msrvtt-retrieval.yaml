extends: violet-finetune
task: retrieval
benchmark: msrvtt-1ka
batch_size: 160
micro_batch_size: 20
val_limit: 1000
model:
  max_input_tokens: 25

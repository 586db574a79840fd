extends: violet-finetune
task: caption
benchmark: msrvtt-caption
epochs: 20
model:
  max_output_tokens: 50

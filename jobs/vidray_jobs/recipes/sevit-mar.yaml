# SeViT with marginalisation, at the paper's settings. Every other SeViT recipe extends this one.
# The paper's `max_input_tokens` and `max_output_tokens` vary, so each benchmark's recipe sets them.
task: qa
epochs: 5
batch_size: 16
model:
  generator: Salesforce/blip-vqa-base
  fusion: mar
  selector: topk
  train_k: 5
  test_k: 10
  generic_discount: 0
  temperature: 1.0
  # Not in the paper: without `retriever_anchor`, fine-tuning degrades retrieval on long videos.
  retriever_anchor: 1.0
  label_smoothing: 0.1
  beams: 6
  no_repeat_ngram: 3
optimizer:
  learning_rate: 3.0e-5
  warmup: 0.01
  weight_decay: 0.01

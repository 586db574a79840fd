# Shared settings of VIOLETv2's downstream tasks. Set `model.weights` to the pre-trained model.
# The paper gives the batch size per GPU but no GPU count; `batch_size` assumes eight GPUs.
extends: violet-pretrain
task: qa
batch_size: 192
micro_batch_size: 24
val_limit: null
model:
  weights: models:/violet-pretrain/latest
  frames: 5
  max_input_tokens: null
  pretraining: null
optimizer:
  learning_rate: 2.0e-5

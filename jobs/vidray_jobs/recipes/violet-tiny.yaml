# A small VIOLETv2 for a CPU: a frozen Swin-T on two small frames, under one layer of MiniLM.
# To fine-tune the exported model: task=retrieval model.weights=MODEL
extends: violet-pretrain
epochs: 2
max_steps: 250
batch_size: 16
micro_batch_size: 16
val_limit: 128
model:
  backbone: tiny
  backbone_init: microsoft/swin-tiny-patch4-window7-224
  backbone_rate: 0
  side: 96
  frames: 2
  max_input_tokens: null
  text_init: sentence-transformers/all-MiniLM-L6-v2
  fusion_layers: 1
  # Matching divides scores by `MATCHING_TEMPERATURE` (0.05), so in a run this short, the noise of
  # `dropout` would dominate the scores.
  dropout: 0
  balanced_init: true
  # MiniLM's first layer leaves [CLS] almost constant, which would keep matching at chance.
  uniform_attention_gain: 4
  pretraining:
    targets: [pixel]
    # Retrieval ranks videos, so matching ranks videos as well as captions, over all pairs.
    negatives: 15
    symmetric_matching: true
    # Without `loss_weights`, the gradient of the `mlm` loss dominates that of the `pixel` loss.
    loss_weights: {mlm: 0.5, pixel: 10}
optimizer:
  learning_rate: 1.0e-3

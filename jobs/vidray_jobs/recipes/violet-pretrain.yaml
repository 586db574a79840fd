# VIOLETv2's pre-training at the paper's settings, for 32 GPUs of 28 videos each.
# Give WebVid as `store` and CC3M as `more_stores`.
task: pretrain
epochs: 10
batch_size: 896
micro_batch_size: 28
val_limit: 5000
model:
  family: violet
  backbone: base
  backbone_init: kinetics
  frames: 4
  max_input_tokens: 32
  pretraining:
    targets: [sif]
    masking: [random, blockwise]
    video_ratio: 0.3
    text_ratio: 0.15
optimizer:
  learning_rate: 5.0e-5
  warmup: 0.1
  least_rate: 1.0e-8
  weight_decay: 1.0e-3
  betas: [0.9, 0.98]

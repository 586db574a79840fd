# The paper indexes these long videos at half the default `fps`: ingest them with `--fps 0.5`.
extends: sevit-fid
benchmark: activitynet-qa
batch_size: 32
model:
  max_input_tokens: 32
  max_output_tokens: 10

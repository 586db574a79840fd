# A GIF lasts about three seconds: ingest with `--fps 4`, or it has fewer than `test_k` frames.
# GIFs are so short that the paper uses `selector: uniform` instead of retrieval.
extends: sevit-fid
benchmark: tgif-frame
model:
  selector: uniform
  train_k: 3
  test_k: 6
  max_input_tokens: 32
  max_output_tokens: 10

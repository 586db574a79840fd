# For a CPU: the vision tower is frozen, so each frame's features are computed once and cached.
# Only the answer decoder and the query encoder are trained.
extends: sevit-mar
epochs: 1
max_steps: 100
val_limit: 200
model:
  train_vision: false
  train_encoder: false
  train_embeddings: false
  test_k: 5
  # With `retriever_rate: 1`, 40 steps on short clips halved the retrieval hit rate on long videos.
  retriever_rate: 0.1

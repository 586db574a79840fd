# Fusion-in-Decoder. A run with `fusion: mar` comes first, to warm up the retriever.
extends: sevit-mar
model:
  fusion: fid
  anneal: true

"""Training: Ray Train runs DeepSpeed, and Ray Data loads its batches."""

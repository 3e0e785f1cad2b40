"""Small helpers that teach nothing about distributed training."""

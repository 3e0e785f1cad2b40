"""Text in, tokens and batches out."""

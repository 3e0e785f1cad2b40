"""What a model must show for its layers to be sharded, and the kernels that ours use."""

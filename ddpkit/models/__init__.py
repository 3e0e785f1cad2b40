"""Models, which know nothing of meshes, axis names or strategies."""

"""The import path that the manual shows. The code is in `ddpkit/layers/layered.py`."""

from ddpkit.layers.layered import LayeredModel, Split, positions

__all__ = ["LayeredModel", "Split", "positions"]

"""Distributed training with JAX, written by hand and proved against one device."""

import lazy_loader

# The public names are listed in __init__.pyi and load on first use, so `import ddpkit` is instant.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

"""What the lessons need around the library: exercises that check themselves, and copies."""

import lazy_loader

# `grade` loads on first use, so that copying the lessons does not import JAX.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

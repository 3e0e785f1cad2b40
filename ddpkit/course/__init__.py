"""Support for the lessons: the exercises' checkers, the lab folder and the export to Colab."""

import lazy_loader

# `grade` loads on first use, so that copying the lessons does not import JAX.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

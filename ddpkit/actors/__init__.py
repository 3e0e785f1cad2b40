"""Asynchronous work on a Dask cluster: a parameter server, map-reduce, evolution and search."""

import lazy_loader

# The names in __init__.pyi load on first use, so this package imports without Dask.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

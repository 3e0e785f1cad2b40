"""Work that is not in lockstep: processes that each do their own job, scheduled by Dask."""

import lazy_loader

# The names in __init__.pyi load on first use, so this package imports without Dask.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

"""Distributed training with JAX, written by hand and proved against one device."""

import sys

import lazy_loader

from ddpkit.utils import cuda_plugin

# The public names are listed in __init__.pyi and load on first use, so `import ddpkit` is instant.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

cuda_plugin.defer()

if "IPython" in sys.modules:
    from ddpkit.plots.notebook import draw_reports

    draw_reports()

"""The course's figures. Each function returns a `Picture`, or an interactive `Explorer`.

A lesson's own figures are in one file, whose docstring names the lesson. The other files are
shared: `style`, `marks` and `lanes` draw the parts of a figure, `interactive` adds controls, and
`charts`, `linear`, `shards` and `timetable` have the figures that several lessons use.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

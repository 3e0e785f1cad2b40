from .charts import bars as bars
from .charts import curves as curves
from .placement import placement as placement
from .style import Picture as Picture

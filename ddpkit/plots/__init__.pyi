from .charts import bars as bars
from .charts import curves as curves
from .style import Picture as Picture

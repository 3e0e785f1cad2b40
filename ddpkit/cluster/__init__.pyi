from .job import Job as Job
from .job import find_job as find_job
from .joining import join as join
from .joining import stay_local as stay_local
from .launcher import launch as launch

from .grading import grade as grade

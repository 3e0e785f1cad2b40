"""What the lessons need around the library: exercises that check themselves, and copies."""

from ddpkit.course.grading import grade

__all__ = ["grade"]

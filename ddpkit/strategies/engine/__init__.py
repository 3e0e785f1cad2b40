"""What every strategy shares: the step, the update, and where each array is placed."""

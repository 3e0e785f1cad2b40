"""Memory and traffic: predicted by formulas, and read from compiled programs."""

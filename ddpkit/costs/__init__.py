"""Memory and traffic: predicted on paper, and read from compiled programs."""

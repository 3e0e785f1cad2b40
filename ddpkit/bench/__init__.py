"""Benchmarks of collectives and of training on this machine."""

"""The check that makes a step equal one device's, or refuses it. Start with `guard.py`."""

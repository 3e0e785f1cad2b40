"""Train a GPT: settings, the loop, checkpoints and the run's folder."""

"""The preset sizes of the GPT. This module does not import JAX, so `--help` stays quick."""

PRESETS: dict[str, dict[str, int]] = {
    "tiny": {"layers": 4, "heads": 4, "width": 128, "context": 64},
    "small": {"layers": 6, "heads": 6, "width": 384, "context": 256},
    "gpt2": {"layers": 12, "heads": 12, "width": 768, "context": 1024},
    "gpt2-medium": {"layers": 24, "heads": 16, "width": 1024, "context": 1024},
}

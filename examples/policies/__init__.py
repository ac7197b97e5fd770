"""The README's picture, from real runs: ``python -m examples.policies [FILE]``."""

"""Real workers under seeded faults, and a checker of what they did. Run it with ``make chaos``."""

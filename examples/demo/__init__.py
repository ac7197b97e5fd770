"""Real workers against a real Redis, drawn as timelines: ``make demo``."""

"""A delivery in the pool: asking for its locks, running its body and hooks, and releasing."""

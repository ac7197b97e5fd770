"""A delivery in the pool: its attempt at the locks, its hooks, restarts and workflows."""

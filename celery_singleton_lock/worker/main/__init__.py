"""A delivery in the worker's main process, from its arrival to its acknowledgement."""

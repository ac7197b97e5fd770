"""The caller's side of a call: its message and header, merging it, and the shared results."""

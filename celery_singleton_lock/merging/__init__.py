"""The message, the caller's side of a call, and the results that callers share."""

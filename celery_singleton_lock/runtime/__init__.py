"""What every layer needs of its process: threads, the log, signals and tracing."""

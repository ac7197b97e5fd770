"""What every layer needs of its process: the log, real threads, and Celery's private names."""

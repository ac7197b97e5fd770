"""A Django project with a PostgreSQL schema for each tenant. Only subprocesses import it."""

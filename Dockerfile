# The image in which docker-compose.yml runs the example app.
FROM python:3.13-slim

WORKDIR /app
COPY pyproject.toml README.md LICENSE ./
COPY celery_singleton_lock celery_singleton_lock
RUN pip install --no-cache-dir .
COPY examples examples

USER nobody
ENTRYPOINT ["celery", "-A", "examples.beat_app"]

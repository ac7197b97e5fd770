# Runs examples/beat_app: a job that is slower than its period, on two workers.
#   docker compose up --build

x-app: &app
  build: .
  environment:
    REDIS_URL: redis://redis:6379/0
  depends_on:
    redis:
      condition: service_healthy

x-worker: &worker
  <<: *app
  command: worker --concurrency 2 --loglevel INFO

services:
  redis:
    image: redis:7-alpine
    # A server that evicts keys could evict a lock.
    command: redis-server --maxmemory-policy noeviction
    healthcheck:
      test: ["CMD", "redis-cli", "ping"]
      interval: 1s
      retries: 30

  worker-1: *worker

  worker-2: *worker

  beat:
    <<: *app
    command: beat --schedule /tmp/schedule --loglevel INFO

# A whole cluster on one host. docs/howto/compose.md says how to write the .env that this needs.
name: labq

x-environment: &environment
  LABQ_BROKER: redis://:${REDIS_PASSWORD:?set it in .env, as docs/howto/compose.md shows}@redis:6379/0

x-labq: &labq
  image: labq
  pull_policy: never  # the consumer's service builds it. Two builds of one name collide
  init: true
  user: ${LABQ_UID:?set it in .env to your id -u}:${LABQ_GID:?set it in .env to your id -g}
  environment: *environment
  volumes:
    # Under one path inside and out, so that the paths in tables and mail are true.
    - type: bind
      source: ${LABQ_SHARED:?set it in .env to the folder that holds your projects}
      target: ${LABQ_SHARED}
  depends_on:
    redis: {condition: service_healthy}
  restart: unless-stopped

x-worker: &worker
  <<: *labq
  command: [celery, -A, workers, worker, -Q, gpu]
  shm_size: ${LABQ_SHM:-8gb}  # DataLoader workers and NCCL need far more than Docker's 64 MB
  stop_signal: SIGQUIT  # jobs get their grace to checkpoint, and go back to the queue
  stop_grace_period: 10m
  healthcheck:
    test: [CMD, python, -m, broker.health, worker]
    start_period: 30s

services:
  redis:
    image: redis:7-alpine
    user: redis
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD}
    # The settings come through standard input, so that the password is in no process listing.
    command:
      - sh
      - -c
      - |
        exec redis-server - <<SETTINGS
        port 6379
        bind 0.0.0.0
        requirepass "$$REDISCLI_AUTH"
        appendonly yes
        maxmemory-policy noeviction
        SETTINGS
    volumes: [redis:/data]
    healthcheck:
      test: [CMD-SHELL, redis-cli -p 6379 ping | grep -q PONG]
      interval: 5s
    restart: unless-stopped

  worker:
    <<: *worker
    profiles: [cpu]

  gpu-worker:
    <<: *worker
    profiles: [gpu]
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu, compute, utility, graphics]}  # graphics: EGL

  consumer:
    <<: *labq
    build: .
    command: [python, -m, results]
    environment:
      <<: *environment
      LABQ_SMTP_HOST: mail
      LABQ_SMTP_PORT: "1025"
      LABQ_SMTP_TLS: none
      LABQ_SMTP_FROM: labq@localhost
    healthcheck:
      test: [CMD, python, -m, broker.health, consumer]
      start_period: 30s

  flower:
    <<: *labq
    command: [labq, flower, --address, 0.0.0.0, --port, "5555"]
    environment:
      <<: *environment
      FLOWER_BASIC_AUTH: labq:${FLOWER_PASSWORD:?set it in .env, as docs/howto/compose.md shows}
    ports: [127.0.0.1:5555:5555]
    healthcheck:
      test: [CMD, python, -c, "import urllib.request; urllib.request.urlopen('http://127.0.0.1:5555/healthcheck')"]
      start_period: 30s

  mail:
    image: axllent/mailpit:v1.27  # it has a health check of its own
    ports: [127.0.0.1:8025:8025]
    restart: unless-stopped

  labq:  # docker compose run --rm -w "$PWD" labq grid sweep.yaml
    <<: *labq
    profiles: [command]
    entrypoint: [labq]
    command: [status]
    environment:
      <<: *environment
      LABQ_USER: ${USER:-labq}
    restart: "no"

volumes:
  redis:

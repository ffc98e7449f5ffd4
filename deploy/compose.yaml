# export REDIS_PASSWORD=$(openssl rand -hex 16)
# docker compose --file deploy/compose.yaml up --build
#
# Other services use snowshed:6380 and the host uses 127.0.0.1:6380, with Redis's password.
name: snowshed

services:
  redis:
    image: redis:8-alpine
    command:
      - redis-server
      - --requirepass
      - ${REDIS_PASSWORD:?set it to a password of letters and digits}
      - --maxmemory
      - 256mb
      - --maxmemory-policy
      - allkeys-lru
    restart: unless-stopped

  snowshed:
    build:
      context: ..
      dockerfile: deploy/Dockerfile
    image: snowshed:0.3.0
    environment:
      SNOWSHED_CONFIG: /etc/snowshed/snowshed.toml
      SNOWSHED_LISTEN: 0.0.0.0:6380
      SNOWSHED_UPSTREAM: redis://:${REDIS_PASSWORD}@redis:6379
    volumes:
      - ./snowshed.toml:/etc/snowshed/snowshed.toml:ro
    ports:
      - 127.0.0.1:6380:6380
    depends_on:
      - redis
    # The default drain of 5 s, and up to 10 s for commands in flight.
    stop_grace_period: 20s
    read_only: true
    cap_drop:
      - ALL
    security_opt:
      - no-new-privileges:true
    restart: unless-stopped

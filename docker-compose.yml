# Loopstop over a ClickHouse server. Set two secrets, then `docker compose up --build`:
#   export LOOPSTOP_TOKEN=$(openssl rand -hex 24) CLICKHOUSE_PASSWORD=$(openssl rand -hex 24)
name: loopstop

services:
  loopstop:
    build: .
    environment:
      LOOPSTOP_TOKEN: ${LOOPSTOP_TOKEN:?set LOOPSTOP_TOKEN to a secret}
      LOOPSTOP_CLICKHOUSE: http://loopstop:${CLICKHOUSE_PASSWORD:?set CLICKHOUSE_PASSWORD to letters and digits}@clickhouse:8123/loopstop
    ports:
      - 127.0.0.1:4317:4317
      - 127.0.0.1:4318:4318
    volumes:
      - orders:/data
    depends_on:
      clickhouse:
        condition: service_healthy
    restart: unless-stopped
    stop_grace_period: 30s

  clickhouse:
    image: clickhouse/clickhouse-server:25.8
    environment:
      CLICKHOUSE_DB: loopstop
      CLICKHOUSE_USER: loopstop
      CLICKHOUSE_PASSWORD: ${CLICKHOUSE_PASSWORD:?set CLICKHOUSE_PASSWORD to letters and digits}
    volumes:
      - clickhouse:/var/lib/clickhouse
    ulimits:
      nofile: 262144
    healthcheck:
      # By name, since the image's first start runs a temporary server on loopback alone.
      test: [CMD, wget, --quiet, --spider, "http://clickhouse:8123/ping"]
      interval: 5s
      retries: 24
    restart: unless-stopped

volumes:
  orders:
  clickhouse:

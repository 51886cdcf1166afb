# A cluster on one machine. docs/deployment.md says how to set the four secrets; then
#   docker compose up --build --scale loopstop=3
#   docker compose run --rm demo
name: loopstop

services:
  loopstop:
    build: .
    # No volume is named, so each replica gets one of its own for its copy of the orders.
    command: [serve, --host, 0.0.0.0, --port, "4318", --grpc-port, "4317", --data, /data]
    environment:
      LOOPSTOP_TOKEN: ${LOOPSTOP_TOKEN:?set it to a secret}
      LOOPSTOP_NATS: nats://loopstop:${NATS_PASSWORD:?set it to letters and digits}@nats:4222
      LOOPSTOP_CLICKHOUSE: http://loopstop:${CLICKHOUSE_PASSWORD:?set it to letters and digits}@clickhouse:8123/loopstop
      LOOPSTOP_PUBLIC_URL: ${LOOPSTOP_PUBLIC_URL:-http://127.0.0.1:4318}
      # Passed on if they are set.
      LOOPSTOP_AGENT_TOKENS:
      LOOPSTOP_VIEWER_TOKENS:
      LOOPSTOP_OPERATOR_TOKENS:
      LOOPSTOP_WEBHOOK_URL:
      LOOPSTOP_WEBHOOK_SECRET:
      LOOPSTOP_SLACK_URL:
      LOOPSTOP_RETENTION:
    deploy:
      replicas: 2
    depends_on:
      nats: { condition: service_healthy }
      clickhouse: { condition: service_healthy }
    cap_drop: [ALL]
    restart: unless-stopped
    stop_grace_period: 30s

  # Replicas cannot share a port of the host, so this one holds it for them.
  gateway:
    image: nginxinc/nginx-unprivileged:1.28.2-alpine
    volumes:
      - ./deploy/nginx.conf:/etc/nginx/nginx.conf:ro
    ports:
      - 127.0.0.1:4317:4317
      - 127.0.0.1:4318:4318
    healthcheck:
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:4318/healthz"]
      interval: 5s
      retries: 12
    depends_on:
      loopstop: { condition: service_healthy }
    cap_drop: [ALL]
    restart: unless-stopped

  nats:
    # The plain image has nothing to run a health check with.
    image: nats:2.11.17-alpine3.22
    command: [--config, /etc/nats/loopstop.conf, --jetstream, --store_dir, /data, --port, "4222", --http_port, "8222"]
    environment:
      # NATS parses the value, and without the quotes would take a leading digit for a number.
      NATS_PASSWORD: '"${NATS_PASSWORD:?set it to letters and digits}"'
    volumes:
      - ./deploy/nats.conf:/etc/nats/loopstop.conf:ro
      - nats:/data
    healthcheck:
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:8222/healthz"]
      interval: 5s
      retries: 24
    restart: unless-stopped

  clickhouse:
    image: clickhouse/clickhouse-server:26.8.36.3
    environment:
      CLICKHOUSE_DB: loopstop
      CLICKHOUSE_USER: loopstop
      CLICKHOUSE_PASSWORD: ${CLICKHOUSE_PASSWORD:?set it to letters and digits}
      GRAFANA_PASSWORD: ${GRAFANA_PASSWORD:?set it to letters and digits}
    volumes:
      - ./deploy/clickhouse-users.xml:/etc/clickhouse-server/users.d/grafana.xml:ro
      - clickhouse:/var/lib/clickhouse
    ulimits:
      nofile: 262144
    healthcheck:
      # By name, since the image's first start runs a temporary server on loopback alone.
      test: [CMD, wget, -q, -O, /dev/null, "http://clickhouse:8123/ping"]
      interval: 5s
      retries: 24
    restart: unless-stopped

  grafana:
    image: grafana/grafana:12.3.1
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?set it to letters and digits}
      GF_PLUGINS_PREINSTALL_SYNC: grafana-clickhouse-datasource@4.21.3
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      CLICKHOUSE_HOST: clickhouse
      CLICKHOUSE_USER: grafana
      CLICKHOUSE_PASSWORD: ${GRAFANA_PASSWORD:?set it to letters and digits}
    volumes:
      - ./dashboards/grafana/provisioning:/etc/grafana/provisioning:ro
      - ./dashboards/grafana/dashboards:/etc/grafana/dashboards:ro
      - grafana:/var/lib/grafana
    ports:
      - 127.0.0.1:3000:3000
    healthcheck:
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:3000/api/health"]
      interval: 5s
      retries: 24
      # The first start downloads the plugin.
      start_period: 2m
    depends_on:
      clickhouse: { condition: service_healthy }
    restart: unless-stopped

  demo:
    profiles: [demo]
    build: .
    command: [demo, --url, "http://gateway:4318"]
    environment:
      LOOPSTOP_TOKEN: ${LOOPSTOP_TOKEN:?set it to a secret}
    healthcheck:
      disable: true
    depends_on:
      gateway: { condition: service_healthy }
    cap_drop: [ALL]

volumes:
  nats:
  clickhouse:
  grafana:

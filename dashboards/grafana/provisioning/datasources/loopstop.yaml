# Needs the plugin grafana-clickhouse-datasource. Grafana takes the values from its environment.
apiVersion: 1
datasources:
  - name: Loopstop
    uid: loopstop
    type: grafana-clickhouse-datasource
    jsonData:
      host: $CLICKHOUSE_HOST
      port: 8123
      protocol: http
      username: $CLICKHOUSE_USER
      defaultDatabase: loopstop
    secureJsonData:
      password: $CLICKHOUSE_PASSWORD

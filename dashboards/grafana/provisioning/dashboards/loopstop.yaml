apiVersion: 1
providers:
  - name: Loopstop
    type: file
    options:
      path: /etc/grafana/dashboards

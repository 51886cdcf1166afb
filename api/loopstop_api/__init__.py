"""The server: OTLP endpoints, the control and query API, and the push stream."""

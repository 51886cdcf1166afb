# Loopstop beside an existing backend, for otelcol-contrib 0.144 or later.
# To add it to your own configuration, take the exporter and the pipeline that are named loopstop.
receivers:
  otlp:
    protocols:
      grpc:
        endpoint: ${env:COLLECTOR_HOST:-127.0.0.1}:4317
      http:
        endpoint: ${env:COLLECTOR_HOST:-127.0.0.1}:4318

processors:
  memory_limiter:
    check_interval: 1s
    limit_mib: 1536
  # Stands for whatever sampling or filtering you do now.
  probabilistic_sampler:
    sampling_percentage: 10

exporters:
  otlp_grpc/backend:
    endpoint: ${env:BACKEND_ENDPOINT}
    sending_queue:
      batch: {}

  otlp_http/loopstop:
    endpoint: ${env:LOOPSTOP_ENDPOINT}
    headers:
      Authorization: Bearer ${env:LOOPSTOP_TOKEN}
    # A span that is 1.5 s late is stored, but no longer judged live. The first retry would come after 5 s.
    retry_on_failure:
      initial_interval: 250ms
      max_interval: 5s
      max_elapsed_time: 10m
    sending_queue:
      # In bytes, since a span that holds a conversation can be a thousand times as large as another.
      sizer: bytes
      queue_size: 268435456
      batch:
        sizer: bytes
        # This adds straight to the time that a kill takes.
        flush_timeout: 100ms
        min_size: 1048576
        # No max_size: a single span that exceeds it would be dropped.

service:
  pipelines:
    # Every span, unchanged. With the edits between them sampled away, five test runs look like a loop.
    traces/loopstop:
      receivers: [otlp]
      processors: [memory_limiter]
      exporters: [otlp_http/loopstop]
    traces/backend:
      receivers: [otlp]
      processors: [memory_limiter, probabilistic_sampler]
      exporters: [otlp_grpc/backend]

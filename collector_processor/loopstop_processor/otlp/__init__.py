"""Reading OTLP traces: protobuf or JSON, from a request or a file."""

"""Several servers as one, on NATS JetStream. A single process never imports this package."""

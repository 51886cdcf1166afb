"""Spans, aliases and findings in ClickHouse, embedded or on a server."""

"""Decodes OTLP, keeps live sessions, holds kill orders, and stores and queries spans.

`otlp` needs only the plain install. The rest needs the `server` extra.
"""

"""The engine: spans become steps, steps a session, and a session findings.

It does no I/O and reads no clock, so the agent, the server and `analyze` all run this same code.
"""

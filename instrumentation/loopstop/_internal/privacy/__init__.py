"""What may leave the process. `export.py` is the door."""

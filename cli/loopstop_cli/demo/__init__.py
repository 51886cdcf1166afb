"""`loopstop demo`: a real server and real agent processes, around a scripted model."""

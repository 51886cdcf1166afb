"""What steers an agent short of stopping it, and the guards that a hand-written one calls itself."""

"""Whether a tool call brought anything new, told apart from the noise around it."""

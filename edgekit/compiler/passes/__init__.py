"""The optimisation stage: graph rewrites, each checked against the network before it."""

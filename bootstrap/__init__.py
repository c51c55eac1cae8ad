"""How ranks find and watch each other: unique ids, the root, control messages, liveness."""

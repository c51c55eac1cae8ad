"""The control plane: what ranks tell each other outside their links."""

"""The local side of a port-forward."""

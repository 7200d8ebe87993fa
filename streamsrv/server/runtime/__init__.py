"""Runtimes list pods and start commands in them. `base` is the interface that all implement."""

"""The server: it admits sessions, and bridges their streams to a container runtime."""

"""Connections that carry many channels, in both roles. Each channel is a trio stream."""

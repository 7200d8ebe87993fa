"""Links (byte streams), and the SPDY and WebSocket connections that run over them.

Servers and clients use the same classes. A connection carries channels, each a trio stream.
"""

"""The HTTP server: one port for HTTP/1.1, HTTP/2 and upgrades.

This package accepts connections, does TLS and handles upgrades. Hypercorn serves plain requests.
"""

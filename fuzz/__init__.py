"""Fuzz targets for the parsers that we wrote. Run them with `python -m fuzz`.

A target is a module with `SEEDS` and a `check(data)` that raises when an invariant is broken.
"""

TARGETS = ("spdy_frames", "spdy_headers", "channels", "resize", "grpc", "crilog", "resumable")
TARGETS += ("h2frames", "verbs", "documents", "kubeproto", "users", "tunnel", "ticket")

"""Certificates and TLS contexts. Nothing here imports the rest of streamsrv."""

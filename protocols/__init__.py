"""Wire formats in both roles. Nothing here does I/O or imports the rest of streamsrv."""

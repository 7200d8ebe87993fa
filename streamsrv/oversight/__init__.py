"""The operator's side of `streamsrv sessions`. See docs/audit.md."""

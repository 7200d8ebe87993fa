"""Learning who asked for a session that came through an API server. See docs/audit.md."""

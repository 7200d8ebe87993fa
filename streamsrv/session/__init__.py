"""Sessions: the only place where a client's channels meet a runtime."""

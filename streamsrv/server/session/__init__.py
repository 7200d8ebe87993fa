"""Sessions: the only place where the channels of a connection meet a runtime."""

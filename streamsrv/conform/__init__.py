"""The conformance suite: what any streaming server does, as a client can observe it."""

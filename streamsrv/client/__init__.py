"""The client side: of a streamsrv, an API server, a kubelet or a runtime's streaming URL."""

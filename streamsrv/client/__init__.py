"""A client for streamsrv, a Kubernetes API server, a kubelet or a CRI runtime's streaming URL."""

"""Living in a Kubernetes cluster: asking it who may do what, and being one of its nodes."""

"""Working with a Kubernetes control plane: delegated access checks, and running as a node."""

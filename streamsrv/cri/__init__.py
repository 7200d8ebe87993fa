"""The Container Runtime Interface: as a runtime's client, and as the kubelet's runtime."""

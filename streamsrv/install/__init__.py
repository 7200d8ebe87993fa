"""Putting a node's kubelet under streamsrv, and taking it out again, as root on the host."""

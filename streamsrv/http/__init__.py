"""One port for everything: we accept, do TLS and upgrade; Hypercorn serves plain requests."""

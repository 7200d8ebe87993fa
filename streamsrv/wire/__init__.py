"""The wire: connections that carry streams, and reaching a server. Both sides use it."""

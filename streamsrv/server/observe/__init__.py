"""What an operator can see: the audit log, recordings, metrics and the server's own log."""

"""Exec and attach: the one pump of a command, and the attachment that joins a client to it."""

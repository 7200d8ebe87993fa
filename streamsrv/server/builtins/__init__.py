"""Built-in commands: an exec whose first word is `streamsrv:VERB` is answered by the server."""

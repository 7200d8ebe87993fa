"""`streamsrv webhook`: the admission webhook that takes note of who asks for each session."""

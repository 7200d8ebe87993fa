"""Commands that go on after a cut: the client's side of `--reconnect`."""

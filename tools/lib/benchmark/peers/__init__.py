"""Other engines. Each has a `prepare` function that installs it and returns a `Peer`."""

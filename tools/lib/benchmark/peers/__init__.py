"""The peers: other engines to compare with. Each engine's `prepare` function installs it and returns a `Peer`."""

"""What the SDK and the server have in common. Outside its CLI, the server imports nothing else of the SDK."""

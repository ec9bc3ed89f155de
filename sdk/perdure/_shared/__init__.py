"""What the SDK and the server have in common. Apart from its command line, the server imports nothing else of the SDK."""

"""What the SDK and the server share. Outside its CLI, the server imports only this package and `perdure.v1`."""

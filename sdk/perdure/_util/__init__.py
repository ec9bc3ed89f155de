"""Small helpers that several layers of the SDK use. The server does not import them."""

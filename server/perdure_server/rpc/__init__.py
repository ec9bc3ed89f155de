"""The server's gRPC layer. It turns requests into commands and views, and errors into status codes."""

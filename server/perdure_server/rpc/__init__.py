"""The gRPC edge: it turns requests into commands and views, and errors into status codes."""

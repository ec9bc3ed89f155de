"""The gRPC connection that clients and workers use: channels, retries, failover, and many calls on one stream."""

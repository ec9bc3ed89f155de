"""Everything that the commit loop can be asked to do. Each RPC that changes something becomes one of these commands."""

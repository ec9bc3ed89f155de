"""A workflow's steps, from the call that makes one to the history entry that ends it."""

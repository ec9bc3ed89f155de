"""The commit loop: it takes commands, has the core decide them, and answers once they are on disk."""

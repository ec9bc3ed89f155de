"""Lists log lines, and lets a caller follow new ones."""

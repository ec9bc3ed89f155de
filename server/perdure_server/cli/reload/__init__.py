"""The worker of `perdure dev`, which is restarted whenever a Python file is saved."""

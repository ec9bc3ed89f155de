"""The commands of `perdure`. Each module has one command, or a group of related commands."""

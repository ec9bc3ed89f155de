"""The commands of `perdure`. Each module holds one command, or a group of related commands."""

"""The reader's side: applies a payload's hints to the value that pydantic has read from its JSON."""

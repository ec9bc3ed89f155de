"""A module for each page, or for each few that belong together."""

"""What mkdocs.yml needs to build the manual as a site: `hooks` for the pages, and `api` for the Python reference."""

"""The dashboard: pages rendered on the server, which one small script keeps up to date."""

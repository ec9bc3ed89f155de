"""The Perdure server and command line. Nothing in this package is a public API."""

"""`App`, which collects the handlers, workflows and middleware that a worker serves."""

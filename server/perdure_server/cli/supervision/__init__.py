"""`perdure worker --processes N`: a supervisor, and the workers that it runs."""

"""What users define: handlers, stages, pipelines and their options. Each is converted here to a protocol message."""

"""What the scenarios share: databases, deployments, measurements of CPU and memory, and child programs."""

"""A run's graph: how stages are planned and added, how they change status, and what follows when one ends."""

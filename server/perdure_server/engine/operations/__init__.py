"""Large operations: changes that are too big for one transaction, and that still happen completely or not at all."""

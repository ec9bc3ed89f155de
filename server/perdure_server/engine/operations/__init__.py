"""Large operations: changes that are too big for one transaction, and that still happen whole or not at all."""

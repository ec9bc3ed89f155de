"""An attempt at a stage: its lease, what its worker reports meanwhile, and how it succeeds, fails or times out."""

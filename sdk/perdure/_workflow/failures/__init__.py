"""The errors of workflow code: what a failed step raises, who handled it, and whether the code compensated."""

"""Why a stage or a run has not ended, how urgent that is, and what a person can do about it."""

"""The code of `tools/bench`. `cli` lists the scenarios, and `scenarios.steps` the other engines, or peers."""

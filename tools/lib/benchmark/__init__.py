"""The code of `tools/bench`.

`cli` lists the scenarios. `scenarios.steps` lists the peers, which are the other engines that Perdure is compared
with.
"""

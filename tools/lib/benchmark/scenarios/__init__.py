"""One module for each scenario of `tools/bench`. Each has a `run` that takes `Settings` and returns a `Result`."""

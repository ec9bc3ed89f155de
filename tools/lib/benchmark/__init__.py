"""The benchmark that `tools/bench` runs. Scenarios are listed in `cli`, and peers in `steps`."""

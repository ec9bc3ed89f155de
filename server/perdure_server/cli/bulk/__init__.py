"""Reruns or cancels all the runs that match some filters. `flow` has the steps, in order."""

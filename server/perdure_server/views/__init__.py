"""Everything that people and clients read: masked, paged, and with the reason for each wait.

A view is a function of a `ViewReader` and a request. It runs on a reader thread, sees the database through one read
transaction, and changes nothing. It reads rows directly instead of loading a run, so that its memory stays bounded
however large the run is.
"""

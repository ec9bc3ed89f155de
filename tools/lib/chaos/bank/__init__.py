"""Transfers among entities, which go on beside the other runs, and the checks on them."""

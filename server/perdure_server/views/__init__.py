"""Every read that a person sees: masked, paged, and with the reason for each wait."""

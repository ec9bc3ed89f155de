"""Views of runs and their stages, for the RPCs and for the dashboard's pages."""

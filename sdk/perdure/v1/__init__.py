"""Generated from proto/ by tools/stubs."""

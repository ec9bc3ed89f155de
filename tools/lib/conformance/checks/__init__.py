"""Each public function here is a check. Its docstring is what the suite prints."""

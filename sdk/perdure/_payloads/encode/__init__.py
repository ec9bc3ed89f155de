"""The sender's side: describes a value, writes its JSON, and checks that the value can be read back."""

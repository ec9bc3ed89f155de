"""What ends a wait from outside its run: a signal, or a person's decision."""

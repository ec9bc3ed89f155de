"""`Client` and `AsyncClient`. Each call is written once, as a generator, and run by a blocking or an async driver."""

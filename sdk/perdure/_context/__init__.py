"""A handler's `ctx`, and the parts behind it: context values, outputs, cancellation, the log and the outbox."""

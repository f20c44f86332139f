"""The operator's side of a validator: a read-only page, a feed of its log, and metrics."""

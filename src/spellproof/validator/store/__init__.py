"""Everything that outlives a process. Each function runs in its caller's transaction."""

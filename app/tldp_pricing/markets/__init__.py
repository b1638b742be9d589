"""A market's stored state and definition, and the lock under which they change."""

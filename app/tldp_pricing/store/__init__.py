"""The SQL store. It is the source of truth; all in-process state is a cache of it."""

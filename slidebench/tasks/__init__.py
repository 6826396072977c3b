"""Finding and loading tasks and suites, and drafting a new task for `init`."""

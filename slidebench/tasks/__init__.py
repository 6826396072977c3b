"""This package finds and loads tasks and suites, and drafts a new task for `init`."""

"""This package holds the built-in metrics' functions, and the intervals and tests of scores."""

"""This package reads a task's tables and labels, and splits its patients (see `splits.py`)."""

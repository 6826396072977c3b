"""This package holds the frozen, validated form of a task, and reads YAML into it."""

"""This package defines what a run stores, writes it to a result folder, and reads it back."""

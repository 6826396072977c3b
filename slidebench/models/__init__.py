"""This package finds weights, chooses a device, and builds a model from its spec."""

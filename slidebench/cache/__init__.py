"""This package caches work by its content: nothing is computed twice, and nothing stale is used."""

"""This package says what a plugin declares and implements, and finds plugins and their code."""

"""Finding plugins, and the code that their specs name."""

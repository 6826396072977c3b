"""The user's own tissue masks and regions. docs/masks.md describes them."""

"""This package builds the leaderboard from records, and writes it in its text formats."""

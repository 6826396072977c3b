"""This package shows results as tables, a leaderboard, a web page and figures."""

"""One record for each metric and for each kind of target. Other code asks these records."""

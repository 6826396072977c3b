"""A slide encoder's attention, computed again for one slide and drawn over it."""

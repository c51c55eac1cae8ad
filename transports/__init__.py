"""Links that carry bytes between two ranks."""

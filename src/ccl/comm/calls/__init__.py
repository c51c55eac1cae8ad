"""What a call needs of Python: rare inputs, the words of refusals, works, groups and streams."""

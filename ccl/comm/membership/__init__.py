"""Making a communicator: from a unique id, or from a parent by split, shrink or grow."""

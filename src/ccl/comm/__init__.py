"""The communicator: its init job, argument intake, work and groups, failure diagnosis."""

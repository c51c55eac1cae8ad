"""Topology, schedules, their checker and the choice between them: pure functions, no I/O."""

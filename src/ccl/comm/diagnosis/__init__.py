"""Finds out why a call is slow or has failed, and says so in the terms of the program."""

"""The control plane: what ranks tell each other outside their links.

peers, report     failures, farewells and deaths, and a rank's account of its calls
attempt, dispute  the agreement in one call of `shrink`; attempt.py explains why it is safe
agreement, notes  one rank's part in all such calls, and their messages
survivors         runs the agreement, which has no I/O, on the mailbox and the clock
growth            how the members of a `grow` pass its id round, and vote on the outcome
tree, masks       the tree along which both talk, and sets of ranks
"""

"""Making a communicator: from a unique id, or from a parent.

start                    the caller's part, which Ctrl-C cannot leave half done
init_job                 finds the members, and builds the rank's parts
split, subgroup, shrink  children that take their table from the parent, with children.py
grow                     a child with newcomers, which meets at a root
exposure                 the child that a window is, and its memory
"""

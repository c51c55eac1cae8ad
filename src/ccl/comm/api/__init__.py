"""The calls that the engine makes, declared: a signature and a docstring each, and no body.

The type of a call's result depends on its arguments. The stub beside each module spells that out.
"""

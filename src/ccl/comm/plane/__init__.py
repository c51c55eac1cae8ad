"""The data plane: programs for the engine, and the links and mappings that they run on."""

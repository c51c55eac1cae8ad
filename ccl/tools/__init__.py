"""The `ccl` command, one module per subcommand."""

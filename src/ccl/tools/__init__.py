"""The `ccl` command, one module per subcommand, and a few that they share."""

"""The `streamtrain` command: one file per subcommand."""

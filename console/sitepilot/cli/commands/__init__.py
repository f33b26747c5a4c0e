"""The subcommands, with one module for each section of the help text."""

"""The `sitepilot` command line: argument parsing and terminal output."""

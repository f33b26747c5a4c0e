"""Expansion of a task number into its parameters, command, files and dependencies."""

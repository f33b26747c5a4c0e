"""Reads and validates the user's TOML files and command lists."""

"""Placeholder substitution in commands, paths and environment variables."""

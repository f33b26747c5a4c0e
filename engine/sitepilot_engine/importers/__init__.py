"""Converters from other tools' configuration files."""

"""Runs tasks on sites: everything but the screens and the command line."""

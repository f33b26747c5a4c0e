"""Runs the core under a virtual clock, against models of sites and workers."""

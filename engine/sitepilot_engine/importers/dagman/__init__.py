"""Converts a DAGMan workflow and its submit files to task groups and tables."""

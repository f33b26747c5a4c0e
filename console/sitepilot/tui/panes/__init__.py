"""Panes that fetch a run's data and render it as styled lines."""

"""The run as a whole: recovery from the store, operator actions and shutdown."""

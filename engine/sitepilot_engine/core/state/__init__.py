"""The records that the core keeps, their indexes and their state machines."""

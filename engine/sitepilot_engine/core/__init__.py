"""Every decision of the engine: events in, commands out, with no I/O, clock, thread or randomness."""

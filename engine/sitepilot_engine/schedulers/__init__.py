"""One adapter package per scheduler. An adapter builds shell commands and parses their output; it performs no I/O."""

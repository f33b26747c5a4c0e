"""The words that separate a command from its arguments in GNU parallel's syntax."""

SEPARATORS = (":::", ":::+", "::::", "::::+")

"""The documented input limits. Each is checked before the work that it bounds."""

MAX_TASKS = 20_000_000  # in a run
MAX_ROWS = 10_000_000  # of a table, a command list or a glob
MAX_TABLE_BYTES = 1 << 30
MAX_WORKBOOK_BYTES = 128 << 20  # of an .xlsx file, uncompressed
MAX_TOML_BYTES = 16 << 20
MAX_LINE_CHARACTERS = 1 << 20
MAX_NESTING_DEPTH = 50  # of quotes and substitutions in a command

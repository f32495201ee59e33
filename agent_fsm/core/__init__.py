"""Charts, events and the fold of a conversation. Nothing here does I/O or reads a clock."""

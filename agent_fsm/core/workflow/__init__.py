"""The user's chart: its definition, checks and proofs, its data, and where a conversation stands in it."""

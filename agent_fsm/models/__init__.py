"""What a turn asks of a language model, and the clients that provide it."""

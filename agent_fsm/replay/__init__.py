"""Replay: a recorded conversation, held again by another version of its agent. Start with `player.py`."""

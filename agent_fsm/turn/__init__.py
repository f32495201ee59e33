"""Performs the steps of a turn. It sees its conversation through `ports.py`, never a host or a machine."""

"""Machines and hosts: they take inputs, schedule turns, keep journals and tell subscribers."""

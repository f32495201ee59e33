"""Bridges to other systems. Each needs the extra of the same name."""

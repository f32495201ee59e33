"""LLM agents as explicit state machines."""

"""The parts that act: they append to the journal, call models and run tools."""

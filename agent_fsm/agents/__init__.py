"""What users declare: agents, tools, hooks and policies. Nothing here runs a turn."""

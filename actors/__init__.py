"""All that imports Ray: thin actors around plain objects, their messages, and the coordinator's loop."""

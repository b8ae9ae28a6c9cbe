"""Process groups, collectives, and how ranks stay in step."""

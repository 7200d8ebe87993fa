"""Named jobs: commands that outlive their connections, with their output spooled to disk."""

"""Jobs: commands with a name and stored output, and the built-in commands that reach them."""

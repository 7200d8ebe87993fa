"""Putting the parts together into a server, and the files that it keeps."""

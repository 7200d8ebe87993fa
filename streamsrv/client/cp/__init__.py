"""Copying files to and from a container."""

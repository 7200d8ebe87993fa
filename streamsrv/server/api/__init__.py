"""The routes, and the one access check that every request passes on any transport."""

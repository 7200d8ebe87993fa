"""The types, limits and small helpers that the client and the server share."""

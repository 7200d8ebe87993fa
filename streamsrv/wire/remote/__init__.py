"""Calling a server: HTTP requests, upgrades, and the client's side of exec and attach."""

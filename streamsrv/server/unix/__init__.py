"""Unix plumbing that the runtimes share: child processes, pipes, cgroups and namespaces."""

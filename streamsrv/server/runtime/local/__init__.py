"""`--runtime process`: pods whose containers are local processes, with no isolation."""

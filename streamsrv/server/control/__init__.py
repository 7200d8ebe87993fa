"""What the supervisor and a worker process say to each other, over a pair of Unix sockets."""

"""Reading and following containers' logs."""

"""What sessions are bridged to. `base` is the interface; it knows no wire format."""

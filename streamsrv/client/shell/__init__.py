"""Many commands on one exec."""

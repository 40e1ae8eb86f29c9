"""Put a graph's work in order, count the memory that this takes, and run it."""

"""What is alive and who holds it, as plain data that holds no array."""

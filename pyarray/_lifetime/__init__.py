"""`Array`, its constructors, the registry, pins, scopes, and the one place that frees."""

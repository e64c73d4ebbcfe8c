"""Settings, and applying them."""

"""One small rule for each kind of growth."""

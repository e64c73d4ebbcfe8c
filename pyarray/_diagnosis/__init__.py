"""Why memory grows: samples over time, and one small rule for each kind of growth."""

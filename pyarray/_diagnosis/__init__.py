"""Why memory grows: ledgers over time, and one small rule for each kind of growth."""

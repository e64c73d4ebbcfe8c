"""`pyarray doctor`: checking what pyarray assumes of this machine."""

"""`plait quantize`: makes a quantised checkpoint with the auto-round library."""

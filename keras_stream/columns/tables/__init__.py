"""Tables that are scanned once, and then read by row number."""

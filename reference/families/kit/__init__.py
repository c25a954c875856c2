"""What the family scripts share."""

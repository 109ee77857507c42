"""What measuring and fitting the selector share."""

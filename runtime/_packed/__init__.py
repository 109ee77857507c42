"""Weight-only formats: `PackedWeight`, how it is made, and how it is stored."""

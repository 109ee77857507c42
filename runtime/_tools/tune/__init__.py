"""`python -m gemmsmith tune`: reads shapes, races the instances on them, and writes a table."""

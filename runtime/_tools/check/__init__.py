"""`python -m gemmsmith check`. The tests of the instances share its operands, answers and drivers."""

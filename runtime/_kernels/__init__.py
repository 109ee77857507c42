"""Turns a checked problem and a chosen instance into a launch, one module for each kernel family."""

"""What everything else stands on: the vocabulary, devices, tensor views, problem types, checks and remembered plans."""

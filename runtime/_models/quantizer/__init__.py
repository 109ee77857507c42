"""Makes gemmsmith a quantizer of transformers, whose loader then reads all but the quantized layers."""

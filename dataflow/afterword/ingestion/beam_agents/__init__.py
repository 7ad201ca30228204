"""The trace events of beam-agents: their decoder, and the assembler that builds activations from them."""

"""The data types that the stages share: activations, outcomes, output rows and the messages between them."""

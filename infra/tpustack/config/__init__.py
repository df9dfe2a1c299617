"""What users write, as typed models. Nothing here calls the network."""

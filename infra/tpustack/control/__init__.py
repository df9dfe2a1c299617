"""What commands and resources do to a stack. It knows neither Pulumi nor the terminal."""

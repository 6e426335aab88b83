"""What a query reads; cached by shape."""

"""Small apps that use the library. The tests run them."""

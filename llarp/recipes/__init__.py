"""What is made for carrying things about a house. The core works without it."""

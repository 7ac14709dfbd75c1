"""Taking turns at a host's cards with the other workers and terminals there, whoever runs them."""

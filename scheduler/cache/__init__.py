"""What sequences keep between steps, and the prefixes that they share: pages, states and snapshots."""

"""The page at `/`: its files, and the one route that only it uses."""

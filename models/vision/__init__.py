"""Vision towers with their projectors, one file each, and what they are written with."""

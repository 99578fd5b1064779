"""Finding frozen layers that compute the same results in every epoch. `collectors/frozen.py` runs these parts."""

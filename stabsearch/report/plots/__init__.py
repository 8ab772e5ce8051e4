"""Each plot, described as data. `svg.py` alone draws them."""

"""A trial of an unchanged script, from outside its process."""

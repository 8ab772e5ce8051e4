"""`ss.Guard`, which stops a running job that has broken, or rewinds it."""

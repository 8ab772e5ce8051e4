"""Other libraries' trainers: each as a workload, and the guard as its callback."""

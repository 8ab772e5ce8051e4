"""Why a trial failed."""

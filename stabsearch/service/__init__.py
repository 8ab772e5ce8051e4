"""A team's queue of sweeps, with its API and page. It runs each sweep as a command."""

"""The proposer and the rules, for a study of the user's own."""

"""The commands of `easydel` that need the whole stack."""

"""`easydel plan`: what a run will cost, from config.json alone."""

"""From prompts to scored samples, for the methods that learn from rewards."""

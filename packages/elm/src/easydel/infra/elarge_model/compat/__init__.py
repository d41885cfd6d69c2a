"""What the configs of other trainers can say."""

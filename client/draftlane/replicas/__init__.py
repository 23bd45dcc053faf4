"""What is known of each target and drafter."""

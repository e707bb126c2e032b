"""`ft synth`: questions and answers that a model writes about documents."""

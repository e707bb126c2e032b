"""`ft check --gpu`: the plan, the memory and the hours on cards that are not here."""

"""The commands of `spellproof-validator`. Each imports what is heavy only when it runs."""

from spellproof.validator.cli import main

main()

from spellproof.soak.cli import main

main()

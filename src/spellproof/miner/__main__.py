from spellproof.miner.cli import main

main()

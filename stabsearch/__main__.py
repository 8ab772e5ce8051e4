from stabsearch.cli.main import main

main()

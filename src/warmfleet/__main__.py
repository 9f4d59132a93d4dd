from warmfleet.cli.main import main

main()
